"""`[tool.goalagent]` and the agents file."""

import pytest

from goalagent.runtime.goals import Goals
from tests.cli.server import MODEL, call, proven

ONE_TURN = ["run", "x", "--id", "g", "--max-turns", "1"]


def project(folder, text):
    (folder / "pyproject.toml").write_bytes(f"[tool.goalagent]\n{text}\n".replace("\n", "\r\n").encode("utf-8-sig"))


def test_the_table_gives_usual_options_and_the_command_line_wins(cli, folder):
    project(folder, 'check = "true"\nprotect = ["tests/"]\nmax-attempts = 3\nmax_time = "10m"\nunattended = true')
    result = cli(*ONE_TURN, "--allow", "checks", "--protect", "docs/", "--max-attempts", 7)
    assert "From pyproject.toml: --check true --protect tests/ --max-time 600 --unattended\n" in result.err
    settings = Goals().settings("g")
    assert (settings.workspace.protect, settings.workspace.shell) == (("tests/", "docs/"), False)
    assert (settings.checks[0].command, settings.max_time, Goals().get("g").limits.max_attempts) == ("true", 600, 7)


@pytest.mark.parametrize(
    "entry",
    [
        'allow = ["shell", "unconfined"]',
        'hide = [" !.env"]',
        'store = "other.db"',
        'workspace = ".."',
        'worker = "touch ran"',
        'mcp = ["mcp.json"]',
        'agents = "agents.toml"',
        'task-file = "../secret"',
        'after = "plain"',
        'price = ["0,0"]',
        'judge = "None"',
        'judge = "local:./model"',
        'judge = "anthropic:claude"',
        "max-tokens = 10_000_001",
        "max-cost = 11",
        "max-attempts = 26",
        "max-depth = 4",
        "concurrency = 0",
        'check-timeout = "1h"',
    ],
)
def test_the_table_cannot_widen_a_run(cli, folder, entry):
    def began_with(id):
        settings = Goals().settings(id)
        return {name: getattr(settings, name) for name in settings.__struct_fields__ if name != "shift"}

    cli("run", "x", "--id", "plain", "--max-turns", 1)
    project(folder, entry)
    assert f"Ignored {entry.split()[0]} in pyproject.toml" in cli(*ONE_TURN).err
    assert began_with("g") == began_with("plain")
    assert Goals().get("g").limits == Goals().get("plain").limits


def test_the_table_chooses_a_model_only_if_the_user_has_not(cli, folder, monkeypatch):
    project(folder, 'model = "openai-chat:theirs"')
    assert f"Model {MODEL}," in cli("run", "x", "--max-turns", 1).err
    monkeypatch.delenv("GOALAGENT_MODEL")
    assert "Model openai-chat:theirs," in cli("run", "x", "--max-turns", 1).err
    project(folder, 'model = "local:./model"')
    cli(*ONE_TURN).assert_refused("no model is chosen")


@pytest.mark.parametrize(
    ("entry", "limits"), [("max-tokens = 9_000_000", (9_000_000, 10)), ("max-cost = 2", (10_000_000, 2))]
)
def test_one_limit_from_the_table_does_not_lift_the_other(cli, folder, entry, limits):
    project(folder, entry)
    cli(*ONE_TURN, "--price", "3,15")
    run = Goals().get("g")
    assert (run.limits.max_tokens, run.limits.max_cost) == limits


@pytest.mark.parametrize("entry", ['check = ["touch ran"]', 'junit = [["touch ran", "*.xml"]]'])
def test_a_checkout_cannot_run_a_command_unasked(cli, folder, entry):
    project(folder, entry)
    cli(*ONE_TURN).assert_refused("touch ran", "--allow checks")
    cli("run", "x", "--max-turns", 1, "--no-project")
    cli("run", "x", "--max-turns", 1, "--check", "true")
    assert not (folder / "ran").exists()
    cli(*ONE_TURN, "--allow", "shell")
    assert (folder / "ran").exists()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("checks = []", "did you mean check?"),
        ('base-url = "x"', "base-url"),
        ("max-tokens = true", "max-tokens"),
        ("max-cost = nan", "max-cost"),
        ('read-only = "no"', "read-only"),
        ("protect = [", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_table_is_named(cli, folder, entry, cause):
    project(folder, entry)
    cli(*ONE_TURN).assert_refused("pyproject.toml", cause)


def test_a_broken_pyproject_without_the_table_can_be_worked_on(cli, folder):
    (folder / "pyproject.toml").write_text("[project\n")
    assert cli("run", "x", "--check", "true", "--judge", "none").status == 0


AGENTS = """hand_on = ["write_file"]

[agents.writer]
description = "Writes one file"
model = "openai-chat:cheap"
tools = ["write_file"]
max-tokens = "200k"
"""


def test_a_named_agent_calls_a_tool_that_the_coordinator_only_hands_on(cli, server, folder):
    (folder / "agents.toml").write_bytes(AGENTS.replace("\n", "\r\n").encode("utf-8-sig"))
    server.script(
        call("delegate_subgoal", objective="write b.txt", agent="writer"),
        call("write_file", path="b.txt", content="the content of b"),
        "Done.",
    )
    server.judge(proven("the content of b"))
    stopped = cli("run", "b.txt exists", "--agents", "agents.toml", "--max-tokens", "1k")
    (folder / "agents.toml").unlink()
    assert cli("resume", stopped.offered("Go on")[1], "--max-tokens", "1M").status == 0
    coordinator, writer = server.requests[:2]
    assert "write_file" not in coordinator.tools
    assert (writer["model"], writer.tools) == ("cheap", ["write_file"])


@pytest.mark.parametrize(
    ("old", "new", "causes"),
    [
        ("model =", "modle =", ["[agents.writer]", "modle", "did you mean model?"]),
        ("[agents.writer]", "[agent.writer]", ["did you mean agents?"]),
        ("openai-chat:cheap", "cheap", ["[agents.writer] model", "unknown model"]),
        ('"200k"', "0", ["[agents.writer] max_tokens"]),
        ('tools = ["write_file"]', "tools = 3", ["[agents.writer]", "tools"]),
        ('tools = ["write_file"]', 'tools = ["wirte_file"]', ["[agents.writer] tools", "wirte_file"]),
        ('hand_on = ["write_file"]', 'hand_on = ["run_command"]', ["hand_on", "--allow shell"]),
        ("tools =", "hand_on =", ["top of the file"]),
        ("[agents.writer]", '[agents."a b"]', ["a b"]),
        ("[agents.writer]", "[agents.writer", ["line 3"]),
    ],
)
def test_a_mistake_in_the_agents_file_is_named(cli, folder, old, new, causes):
    (folder / "agents.toml").write_text(AGENTS.replace(old, new))
    cli("run", "x", "--agents", "agents.toml").assert_refused("agents.toml", *causes)
