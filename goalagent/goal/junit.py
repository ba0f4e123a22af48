"""Checking a test run by its JUnit XML reports, which say more than an exit status."""

import asyncio
import glob
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from goalagent.base.calls import in_thread
from goalagent.base.errors import InvalidValueError
from goalagent.base.text import one_line
from goalagent.base.values import Json
from goalagent.goal.check_results import CheckResult

_MOST_FAILURES_NAMED = 20
_CLOCK_TICK_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Report:
    """Counts of `<testcase>` elements, since the totals that runners write are often wrong, and the first failures."""

    tests: int = 0
    failed: int = 0
    skipped: int = 0
    failures: tuple[str, ...] = ()

    def __add__(self, other: "Report") -> "Report":
        failures = (self.failures + other.failures)[:_MOST_FAILURES_NAMED]
        return Report(self.tests + other.tests, self.failed + other.failed, self.skipped + other.skipped, failures)


def read_report(path: str | Path) -> Report:
    """Raises `InvalidValueError` for a file that cannot be read as XML."""
    from xml.etree.ElementTree import ParseError, iterparse

    tests = failed = skipped = 0
    failures: list[str] = []
    try:
        with open(path, "rb") as file:
            for _, element in iterparse(file):
                if element.tag.rpartition("}")[2] != "testcase":
                    continue
                children = {child.tag.rpartition("}")[2]: child for child in element}
                problem = children.get("failure", children.get("error"))
                tests += 1
                if problem is not None:
                    failed += 1
                    if failed <= _MOST_FAILURES_NAMED:
                        name = " ".join(filter(None, (element.get("classname"), element.get("name"))))
                        failures.append(one_line(f"{name}: {problem.get('message') or problem.text or 'failed'}", 300))
                elif "skipped" in children or element.get("status") in ("notrun", "disabled"):
                    skipped += 1
                element.clear()
    except (OSError, ParseError, LookupError, ValueError) as error:
        raise InvalidValueError(f"{path} is not a readable JUnit report: {error}") from None
    return Report(tests, failed, skipped, tuple(failures))


@dataclass(frozen=True, slots=True)
class JUnitCheck:
    """Runs `command`, and reads the reports matching `report_glob` that this run wrote.

    It passes if the command exits 0, no test failed, and at least one test ran and no fewer than in any earlier run.
    A skipped test has not run.
    """

    command: str
    report_glob: str

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.command, self.report_glob)):
            raise InvalidValueError("a JUnitCheck needs a command and a pattern for its reports, both as text")

    @property
    def name(self) -> str:
        return f"{self.command}  # reports: {self.report_glob}"

    async def run(self, run_command: Callable[[str], Awaitable[CheckResult]], root: Path, state: Json) -> CheckResult:
        before = await in_thread(self._stamps, root)
        if any(abs(time.time() - changed / 1e9) < _CLOCK_TICK_SECONDS for changed, *_ in before.values()):
            await asyncio.sleep(_CLOCK_TICK_SECONDS)  # File times are coarse: a quick rewrite would look stale.
        result = replace(await run_command(self.command), name=self.name, state=state)
        return result if result.not_yet else await in_thread(self._assess, result, root, before)

    def _stamps(self, root: Path) -> dict[Path, tuple[int, ...]]:
        names = glob.glob(self.report_glob, root_dir=root, recursive=True, include_hidden=True)
        stats = {path.resolve(): path.stat() for name in sorted(names) if (path := root / name).is_file()}
        return {path: (stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size) for path, stat in stats.items()}

    def _assess(self, result: CheckResult, root: Path, before: dict[Path, tuple[int, ...]]) -> CheckResult:
        def ending(passed: bool, *lines: str) -> CheckResult:
            return replace(result, passed=passed, output="\n".join((result.output.rstrip(), *lines)).lstrip("\n"))

        after = self._stamps(root)
        fresh = [path for path, stamp in after.items() if before.get(path) != stamp]
        if not fresh:
            stale = "; the one that is there is stale" if after else ""
            return ending(False, f"this run wrote no report matching {self.report_glob}{stale}")
        try:
            report = sum(map(read_report, fresh), Report())
        except InvalidValueError as error:
            return ending(False, str(error))
        ran = report.tests - report.skipped
        most = max(ran, result.state["ran"] if result.state else 0)
        result = replace(result, state={"ran": most})
        counts = f"{ran - report.failed} passed, {report.failed} failed, {report.skipped} skipped"
        if ran < most:
            return ending(False, *report.failures, f"{counts}: fewer tests ran than the {most} before")
        if not ran:
            return ending(False, f"{counts}: no test ran")
        return ending(result.passed and not report.failed, *report.failures, counts)
