"""A wrong call is refused before a local model is loaded."""

import pytest

from goalagent.base.errors import InvalidValueError
from goalagent.models import local


@pytest.fixture(autouse=True)
def loading(monkeypatch):
    def load(name, **_):
        raise InvalidValueError(f"loading {name}")

    monkeypatch.setattr(local, "LocalModel", load)


@pytest.mark.parametrize("chosen", ["--model", "--judge", "environment"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--check", "no-such-program"], "no-such-program"),
        (["--task-file", "missing.txt"], "missing.txt"),
        (["--after", "nobody"], "nobody"),
        (["--id", "no good"], "no good"),
        (["--approve", "no_tool"], "no_tool"),
        (["--max-cost", "1"], "price"),
        (["--price", "openai:other=1,2"], "openai:other"),
        (["--task", "-"], "loading m"),
    ],
)
def test_the_model_is_loaded_last(cli, monkeypatch, chosen, options, cause):
    if chosen == "environment":
        monkeypatch.setenv("GOALAGENT_MODEL", "local:m")
    else:
        options = [*options, chosen, "local:m"]

    cli("run", "anything", *options, input="do it").assert_refused(cause)
