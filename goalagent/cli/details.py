"""All that `show` says about a goal."""

from collections.abc import Iterator

from goalagent.base.text import clip, one_line
from goalagent.cli import wording
from goalagent.cli.endings import Commands, answer_text, next_steps, totals, waiting_lines
from goalagent.cli.screen import Line, Part, line
from goalagent.continuation.records import Status
from goalagent.goal.proof import ANSWER_ALONE
from goalagent.runtime.run import Run
from goalagent.runtime.settings import Recipe, Settings

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan", " ": ""}


def detail_lines(run: Run, settings: Settings, commands: Commands) -> Iterator[Line]:
    children = list(wording.descendants(run))
    sections = [
        _facts(run, settings),
        _proof(run),
        _section("Earlier attempts", [next(wording.verdict_lines(each, "  ")) for each in run.verdicts[:-1]]),
        _section(f"Sub-goals: {wording.tally(each.status for each in children)}", list(wording.tree_lines(run, "  "))),
        _section("Answer", [line(answer_text(run), lead="  ")] * (run.output not in (None, ""))),
        waiting_lines(run),
        commands.offer("Parent", "show", run.parent_id) if run.parent_id else next_steps(run, commands, settings),
    ]
    for number, lines in enumerate(filter(None, map(list, sections))):
        yield from [line()] * bool(number) + lines


def _section(title: str, lines: list[Line]) -> Iterator[Line]:
    return iter([line((title, "bold")), *lines] if lines else [])


def _facts(run: Run, settings: Settings) -> Iterator[Line]:
    recipe, is_root = (None if run.agent else settings.recipe) or Recipe(), run.parent_id is None
    priced = run.usage.cost is not None or settings.needs_price
    facts: dict[str, Part | None] = {
        "Goal": (run.id, "bold"),
        "Condition": run.condition,
        "Task": clip(run.task, 2000) if run.task and run.task != run.condition else None,
        "Status": wording.state(run.status),
        "Reason": run.reason if run.reason != run.question else None,
        "Agent": run.agent,
        "Withheld": ", ".join(run.withheld),
        "Worker" if recipe.worker else "Model": recipe.worker or recipe.model,
        "Judge": recipe.judge or recipe.model,
        "Workspace": settings.workspace.root if settings.workspace else None,
        "Spent": totals(run, settings),
        "Limits": wording.limits_in_words(run.limits, priced=priced) if is_root else None,
        "Started": wording.moment(run.created_at),
    }
    return (line(value, lead=(name.ljust(11), "dim")) for name, value in facts.items() if value)


def _proof(run: Run) -> Iterator[Line]:
    if not run.verdicts:
        return
    verdict = run.verdicts[-1]
    if wording.is_unverified(run):
        yield line(("Unverified: ", "bold yellow"), "no judge or check has looked at this answer.")
        return
    if run.status is not Status.COMPLETED:
        yield line((f"Latest verdict, on attempt {verdict.attempt}: ", "bold"), one_line(verdict.reason, 1000))
    elif verdict.reason.endswith(ANSWER_ALONE):
        yield line(("Proof", "bold"), (" (from the answer alone: no tool result or check supports it)", "yellow"))
    else:
        yield line(("Proof", "bold"), "" if verdict.criteria else f": {verdict.reason}")
    yield from wording.proof_lines(verdict.criteria)


def diff_lines(diff: str) -> Iterator[Line]:
    for text in diff.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        style = "bold" if text.startswith(("+++ ", "--- ")) else _DIFF_STYLES.get(text[:1], "bold")
        yield line((text, style), wrap=False)
