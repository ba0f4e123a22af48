"""Reading the text files in `prompts/`."""

from functools import cache
from string import Template


@cache
def _template(name: str) -> Template:
    from importlib.resources import files

    return Template(files("goalagent.prompts").joinpath(f"{name}.txt").read_text(encoding="utf-8").strip())


def prompt(name: str, /, **values: object) -> str:
    """The prompt `name` with each `$placeholder` filled in. Values are never expanded in turn."""
    return _template(name).substitute(values)
