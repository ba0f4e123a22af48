"""The comparison's tables. A target holds goalagent's worst row against the best peer of the same run."""

from collections.abc import Iterator

from evals.speed.tables import duration, figure, hardware, megabytes, outcome, table
from evals.speed.workload import CHILD_TURNS, PAYLOAD_BYTES

_TIMES_FASTER_AT = {"20": 3, "200": 10, "1000": 25}
_FAN_OUT_TIMES, _SDK_TIMES, _START_TIMES = 10, 3, 4
_FAN_OUT_BYTES = 170e6
_DISK_TIMES, _DISK_FROM_TURNS = 2, 200
_FLOOR = "The floor"
_APIS = {"responses": "openai SDK, Responses", "messages": "anthropic SDK, Messages"}


def _ours(rows: dict, name: str) -> float:
    return max(figures[name] for label, figures in rows.items() if "goalagent" in label)


def _best_peer(rows: dict, name: str) -> tuple[float, str]:
    peers = (label for label in rows if "goalagent" not in label and not label.startswith(_FLOOR))
    return min((rows[label][name], label) for label in peers)


def _faster(what: str, rows: dict, times: int) -> tuple:
    seconds, peer = _best_peer(rows, "seconds")
    ratio = seconds / _ours(rows, "seconds")
    floors = (figures["seconds"] for label, figures in rows.items() if label.startswith(_FLOOR))
    most = "".join(f" (the floor: {figure(seconds / floor)}x)" for floor in floors)
    return what, f"{times}x faster", f"{figure(ratio)}x{most}", peer, outcome(ratio >= times)


def targets(results: dict) -> Iterator[tuple]:
    for turns, rows in results.get("turns", {}).items():
        yield _faster(f"A turn, at {int(turns):,} turns", rows, _TIMES_FASTER_AT[turns])
    for turns, rows in results.get("sync_tool", {}).items():
        yield _faster(f"A turn with a sync tool, at {int(turns):,}", rows, _TIMES_FASTER_AT[turns])
    for turns, rows in results.get("turns", {}).items():
        if int(turns) >= _DISK_FROM_TURNS:
            ratio = _ours(rows, "disk_bytes") / (int(turns) * PAYLOAD_BYTES)
            wanted, met = f"at most {_DISK_TIMES}x", outcome(ratio <= _DISK_TIMES)
            yield f"Disk, at {int(turns):,} turns", wanted, f"{figure(ratio)}x", "the payload", met
    for rows in results.get("fan_out", {}).values():
        yield _faster("Fan-out", rows, _FAN_OUT_TIMES)
        peak, (least, peer) = _ours(rows, "peak_bytes"), _best_peer(rows, "peak_bytes")
        wanted, met = f"no more, and within {megabytes(_FAN_OUT_BYTES)}", outcome(peak <= min(least, _FAN_OUT_BYTES))
        yield "Fan-out's memory", wanted, f"{figure(peak / least)}x", peer, met
    for api, sizes in results.get("sdk", {}).items():
        yield from (_faster(f"A turn through the {_APIS[api]}", rows, _SDK_TIMES) for rows in sizes.values())
    starts = results.get("start", {})
    for label in (label for label in starts if "goalagent" in label):
        rows = {each: figures for each, figures in starts.items() if each == label or "goalagent" not in each}
        yield _faster(label, rows, _START_TIMES)


def _a_turn(rows: dict, label: str, turns: str) -> str:
    return f"{figure(1000 * rows[label]['seconds'] / int(turns))} ({rows[label]['repeats']})" if label in rows else ""


def _timed(figures: dict) -> str:
    return f"{duration(figures['seconds'])} ({figures['repeats']})"


def _by_turns(title: str, columns: dict[str, tuple[str, dict]]) -> Iterator[str]:
    if columns:
        labels = next(iter(columns.values()))[1]
        rows = ([label, *(_a_turn(rows, label, turns) for turns, rows in columns.values())] for label in labels)
        yield table([title, *columns], rows)


def _tables(results: dict) -> Iterator[str]:
    yield table(["Measure", "Target", "Result", "Against", ""], targets(results))
    turns = {f"{int(n):,} turns": (n, rows) for n, rows in results.get("turns", {}).items()}
    sync = {f"{int(n):,}, sync tool": (n, rows) for n, rows in results.get("sync_tool", {}).items()}
    yield from _by_turns("ms a turn (repeats)", turns | sync)
    if sizes := list(results.get("turns", {}).values()):
        rows = (
            [label, *(megabytes(size[label]["disk_bytes"]) for size in sizes), f"{figures['commits_a_turn']:g}"]
            for label, figures in sizes[0].items()
        )
        yield table(["On disk", *turns, "Commits a turn"], rows)
    sdk = {
        f"{_APIS[api]}, {n} turns": (n, rows)
        for api, sizes in results.get("sdk", {}).items()
        for n, rows in sizes.items()
    }
    yield from _by_turns("ms a turn over loopback (repeats)", sdk)
    for children, contenders in results.get("fan_out", {}).items():
        title = f"{int(children):,} judged children of {CHILD_TURNS} tool turns"
        rows = (
            [label, _timed(each), megabytes(each["peak_bytes"]), megabytes(each["disk_bytes"])]
            for label, each in contenders.items()
        )
        yield table([title, "Time (repeats)", "Peak memory", "On disk"], rows)
    if starts := results.get("start"):
        yield table(["Start-up, as a whole process", "Time (repeats)"], ([k, _timed(v)] for k, v in starts.items()))
    if prompts := results.get("prompts"):
        rows = ([label, f"{size['bytes']:,}", f"{size['tokens']:,}"] for label, size in prompts["sizes"].items())
        yield table(["What goalagent adds to a request", "Bytes", f"Tokens of `{prompts['tokenizer']}`"], rows)


def render(results: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return "\n\n".join([*_tables(results), f"{hardware(results['machine'])} Versions: {versions}."])
