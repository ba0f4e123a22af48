"""The report's plots, as inline SVG."""

from collections.abc import Callable, Mapping

from goalagent.base.text import one_line
from goalagent.benchmark.markup import Html, tag
from goalagent.benchmark.rates import Rate
from goalagent.benchmark.summaries import duration, interval, percent

_WIDTH, _RIGHT, _ROW, _AXIS = 520, 490, 26, 24
_MOST_ROWS = 40
_LABEL_CHARS, _CHAR_WIDTH = 30, 7


def _figure(title: str, height: int, marks: list[Html]) -> Html:
    picture = tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {height + _AXIS}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture)


def _scale(left: float) -> Callable[[float], float]:
    return lambda share: round(left + share * (_RIGHT - left), 1)


def _grid(x: Callable[[float], float], height: int, label: Callable[[float], str]) -> list[Html]:
    marks = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        marks.append(tag("line", x1=x(share), x2=x(share), y1=0, y2=height, class_="grid"))
        marks.append(tag("text", label(share), x=x(share), y=height + 16, text_anchor="middle"))
    return marks


def rate_plot(title: str, rates: Mapping[str, Rate], required: float | None = None) -> Html:
    """Each rate as a dot on its confidence interval, with a dashed line at what is required."""
    shown = [(one_line(name, 200), rate) for name, rate in rates.items() if rate.total][:_MOST_ROWS]
    left = 16 + _CHAR_WIDTH * min(_LABEL_CHARS, max((len(name) for name, _ in shown), default=1))
    x, height = _scale(left), _ROW * max(1, len(shown))
    marks = _grid(x, height, lambda share: f"{share:.0%}")
    if required is not None:
        marks.append(tag("line", x1=x(required), x2=x(required), y1=0, y2=height, class_="required"))
    for row, (name, rate) in enumerate(shown):
        y, value = _ROW * row + _ROW // 2, rate.value or 0
        half = _LABEL_CHARS // 2  # Judges' names often differ only at the end.
        label = name if len(name) <= _LABEL_CHARS else f"{name[: half - 1]}…{name[-half:]}"
        marks.append(
            tag(
                "g",
                tag("title", f"{name}: {rate.count:,} of {rate.total:,}, {percent(value)} {interval(rate)}"),
                tag("text", label, x=left - 10, y=y + 4, text_anchor="end"),
                tag("line", x1=x(rate.low), x2=x(rate.high), y1=y, y2=y, class_="interval"),
                tag("circle", cx=x(value), cy=y, r=4.5),
            )
        )
    return _figure(title, height, marks)


def latency_plot(percentiles: list[float]) -> Html:
    x, height, slowest = _scale(48), 120, percentiles[-1] or 1
    marks = _grid(x, height, lambda share: duration(share * slowest))
    marks += [tag("text", f"{at}%", x=40, y=height - at * 1.1 + 4, text_anchor="end") for at in (0, 50, 100)]
    points = " ".join(f"{x(seconds / slowest)},{height - at * 1.1:.1f}" for at, seconds in enumerate(percentiles))
    return _figure("Share of verdicts given within a time", height, [*marks, tag("polyline", points=points)])
