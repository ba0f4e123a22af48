"""Numbers as people type them. What could be read in two ways is refused."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:  # Older releases of click cannot subscript it.
    ParamType = click.ParamType[Any]
else:
    ParamType = click.ParamType

_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e[+-]?\d{1,2})?|\.\d+"
_AMOUNT = re.compile(rf"({_NUMBER}) ?([a-z]*) ?", re.ASCII)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_SECONDS = {
    name: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}


def _read(text: str, units: Mapping[str, int], *, several: bool = False) -> Decimal | None:
    amounts = _AMOUNT.findall(text)
    if not amounts or _AMOUNT.sub("", text) or any(unit not in units for _, unit in amounts):
        return None
    if len(amounts) > 1 and not (several and all(unit for _, unit in amounts)):
        return None
    return sum((Decimal(number.replace(",", "")) * units[unit] for number, unit in amounts), Decimal())


class Quantity(ParamType):
    rule: str

    def __init__(self, *, zero: bool = False) -> None:
        self._zero = zero

    def read(self, text: str) -> float | None:
        raise NotImplementedError

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = str(value).strip().lower()
        number = self.read(text) if len(text) <= 40 else None
        if number is None or not (number or self._zero):
            self.fail(f"{value!r:.60} is not {self.rule.format('' if self._zero else ' above zero')}", param, ctx)
        return number


class Count(Quantity):
    name = "n"
    rule = "a whole number{}, such as 20, 500,000 or 500k"

    def read(self, text: str) -> int | None:
        number = _read(text, _SCALES)
        if number is None or re.fullmatch(r"\d+\.\d+", text):  # 500.000 is half a million in much of the world.
            return None
        return int(number) if number == int(number) else None


class Dollars(Quantity):
    name = "usd"
    rule = "an amount of dollars{}, such as 5 or 2.50"

    def read(self, text: str) -> float | None:
        # With a decimal comma, 1,500 is a thousandth of what it is without.
        number = None if "," in text else _read(text.strip("$ "), {"": 1, "usd": 1})
        return None if number is None else float(number)


class Seconds(Quantity):
    name = "time"
    rule = "a time{}, such as 90 (seconds), 10m or 1h30m"

    def read(self, text: str) -> float | None:
        number = _read(text, _SECONDS | {"": 1}, several=True)
        return None if number is None else float(number)


class Age(Quantity):
    """Seconds. The unit is required, since someone who types 30 may well mean days."""

    name = "age"
    rule = "an age{} with its unit, such as 30d, 12h or 2w"

    def read(self, text: str) -> float | None:
        number = _read(text, _SECONDS, several=True)
        return None if number is None or number > 1000 * 365 * 86400 else float(number)


class Rates(ParamType):
    """A model's spec or `None`, and its two prices."""

    name = "[spec=]in,out"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        spec, _, pair = value.rpartition("=")
        rates = [Dollars().read(each.strip().lower()) for each in pair[:80].split(",")]
        if len(rates) != 2 or None in rates:
            self.fail(f"{value!r:.100} is not two prices in dollars per million tokens, such as 0.50,2", param, ctx)
        return spec.strip() or None, *rates
