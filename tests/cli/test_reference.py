"""`--help`, and the page that must agree with it."""

import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from goalagent.cli import main, run

PAGE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
OWN_PAGES = {"eval", "hook", "mcp", "worker"}


def section(title):
    return re.search(rf"^## {re.escape(title)}\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.parametrize("name", sorted(set(main.list_commands(None)) - OWN_PAGES))
def test_the_page_lists_exactly_the_options_of_each_command(name):
    options = {each.opts[0] for each in main.get_command(None, name).params if isinstance(each, click.Option)}
    cells = re.findall(r"^\| (`--.*?) \| ", section(name), re.MULTILINE)
    assert set(re.findall(r"--[\w-]+", " ".join(cells))) | {"--store", "--json"} == options


def test_the_examples_on_the_page_work(cli, folder):
    for title, name in (("Project options", "pyproject.toml"), ("Named agents", "agents.toml")):
        text = re.search(r"```toml\n(.*?)```", section(title), re.DOTALL)[1]
        (folder / name).write_text(re.sub(r"anthropic:", "openai-chat:", text))
    result = cli("run", "x", "--agents", "agents.toml", "--allow", "shell", "--check", "true", "--judge", "none")
    assert result.status == 0 and "From pyproject.toml" in result.err and "Ignored" not in result.err


def test_help_imports_no_command():
    code = "import sys; from goalagent.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Work until a condition is proven" in printed
    assert not {"rich", "asyncio", "goalagent.runtime", "goalagent.cli.run"} & set(printed.split())


def test_an_unknown_command_lists_the_known(cli):
    cli("status").assert_refused("status", "run, resume, show")


def test_a_command_can_report_its_own_usage_errors(cli, monkeypatch):
    monkeypatch.setattr(run.command, "report_error", lambda error: 7, raising=False)
    result = cli("run", "--nonsense")
    assert (result.status, result.err) == (7, "")
