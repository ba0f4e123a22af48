import json
import sys

import pytest

from goalagent.runtime.goals import Goals
from tests.cli.driving import reads_and_proves
from tests.cli.server import MODEL, Refusal, call, proven, unproven

HOSTILE = "[red]x[/red] [/oops] \x1b]0;title\x07 \x9b2J \u202e"


def test_the_answer_goes_to_stdout_and_progress_to_stderr(cli, server, folder):
    reads_and_proves(server)
    result = cli("run", "a.txt greets", "--id", "g")
    assert (result.status, result.out) == (0, "It says hello.\n")
    lines = result.err.splitlines()
    assert lines[:2] == ["Goal g: a.txt greets", f"Model {MODEL}, judged by the same model"]
    assert lines[3].startswith(f"Workspace {folder}: no shell")
    assert lines[4:9] == [
        "  → read_file a.txt",
        "Attempt 1 proven: The evidence shows it.",
        "  ✓ a.txt greets",
        "Completed: The evidence shows it.",
        "1 attempt, 360 tokens",
    ]


def test_json_is_one_object_whose_cost_follows_the_price(cli, server):
    reads_and_proves(server)
    assert cli("run", "a.txt greets", "--id", "g", "--json", "--price", "$10,$50").json == {
        "id": "g",
        "status": "completed",
        "reason": "The evidence shows it.",
        "output": "It says hello.",
        "attempts": 1,
        "usage": {"input_tokens": 300, "output_tokens": 60, "cost_usd": pytest.approx(0.006)},
        "children": [],
    }


def test_checks_alone_can_prove_a_goal(cli, server):
    server.script("Done.", call("write_file", path="b.txt", content="b"), "Now it is.")
    result = cli("run", "b exists", "--check", "test -f b.txt", "--judge", "none", "--json")
    assert (result.status, result.json["attempts"]) == (0, 2)
    assert "✓ check test -f b.txt" in result.err
    assert not any(request.is_judge for request in server.requests)


def test_a_junit_check_fails_where_no_test_ran(cli):
    junit = ["--junit", "echo '<testsuite/>' > r.xml", "*.xml"]
    result = cli("run", "the tests pass", *junit, "--judge", "none", "--max-attempts", 1)
    assert result.status == 4
    assert "no test ran" in result.err


@pytest.mark.parametrize(
    ("options", "offered", "withheld"),
    [
        ([], {"write_file", "ask_user", "delegate_subgoal"}, {"run_command"}),
        (["--allow", "shell"], {"run_command"}, set()),
        (["--read-only"], {"read_file"}, {"write_file", "edit_file"}),
        (["--unattended", "--max-depth", "0"], {"write_file"}, {"ask_user", "delegate_subgoal"}),
    ],
)
def test_options_choose_the_tools(cli, server, options, offered, withheld):
    cli("run", "x", "--max-attempts", 1, *options)
    tools = set(server.requests[0].tools)
    assert offered <= tools and not withheld & tools


def test_options_reach_the_run(cli, server, tmp_path):
    options = "--concurrency 0 --reserve 2k --check-timeout 1m30s --protect tests/ --hide *.csv --context-window 32k"
    cli(
        "run",
        "x",
        "--id",
        "g",
        "--max-turns",
        1,
        "--workspace",
        tmp_path,
        "--instructions",
        "Be brief.",
        *options.split(),
    )
    settings = Goals().settings("g")
    assert (settings.concurrency, settings.reservation.tokens, settings.check_timeout) == (None, 2000, 90)
    workspace = settings.workspace
    assert (workspace.root, workspace.protect, workspace.hide) == (str(tmp_path), ("tests/",), ("*.csv",))
    assert settings.recipe.context_window == 32_000
    assert "Be brief." in server.requests[0].text


@pytest.mark.parametrize(
    "limit", ["--max-tokens 1k", "--max-cost $0.001 --price 3,15", "--max-turns 1", "--max-attempts 1"]
)
def test_the_offered_command_goes_on_from_a_limit(cli, server, tmp_path, limit):
    reads_and_proves(server)
    server.judge(*[unproven()] * ("attempts" in limit), proven("hello world"))
    stopped = cli("run", "a.txt greets", "--store", tmp_path / "my goals.db", *limit.split())
    assert (stopped.status, stopped.out) == (4, "")
    assert limit.split()[0] in stopped.offered("Go on")
    assert cli(*stopped.offered("Go on")).out == "It says hello.\n"


def test_a_question_blocks_until_it_is_answered(cli, server):
    server.script(call("ask_user", question="Which colour?"), "It is teal.")
    server.judge(proven("teal, please"))
    blocked = cli("run", "the colour is known", "--id", "g", "--json")
    assert (blocked.status, blocked.json["question"]) == (3, "Which colour?")
    assert blocked.offered("Answer") == ["resume", "g", "--message", "YOUR ANSWER"]
    assert cli("resume", "g", "--message", "-", input="teal, please\n").status == 0


@pytest.mark.parametrize("how", ["Approve", "Deny", "--approve", "--deny"])
def test_a_held_call_runs_only_once_approved(cli, server, folder, how):
    content = "x" * 5000 + "end\u200b"
    server.script(call("write_file", path="b.txt", content=content), "Done.")
    blocked = cli("run", "b", "--id", "g", "--approve", "write_file", "--check", "true", "--judge", "none")
    assert blocked.status == 3 and not (folder / "b.txt").exists()
    assert "x" * 5000 + "end\\u200b" in blocked.err
    assert cli("resume", "g").status == 3
    assert cli(*(["resume", "g", how] if how.startswith("-") else blocked.offered(how))).status == 0
    assert (folder / "b.txt").exists() == ("pprove" in how)


def test_a_provider_error_says_why_and_can_be_resumed(cli, server):
    server.script(Refusal(401, "bad key \x1b[2J"))
    stopped = cli("run", "a.txt greets", "--json")
    assert (stopped.status, stopped.json["status"]) == (1, "interrupted")
    assert "bad key" in stopped.err and "\x1b" not in stopped.err
    reads_and_proves(server)
    assert cli(*stopped.offered("Go on")).status == 0


def test_a_refused_resume_still_prints_one_object(cli):
    cli("run", "x", "--id", "g", "--max-tokens", "1k")
    result = cli("resume", "g", "--max-tokens", 10, "--json")
    assert (result.status, result.json["status"]) == (2, "limited")
    assert "can only be raised" in result.json["error"]


def test_resuming_an_ended_run_needs_no_key(cli, server, monkeypatch):
    reads_and_proves(server)
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-the-loopback-server")
    cli("run", "a.txt greets", "--id", "g")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "GOALAGENT_MODEL"):
        monkeypatch.delenv(name)
    result = cli("resume", "g")
    assert (result.status, result.out, len(server.requests)) == (0, "It says hello.\n", 3)
    cli("resume", "g", "--message", "more").assert_refused("--after g")


def test_an_id_does_no_work_twice_and_is_refused_for_another_goal(cli, server):
    reads_and_proves(server)
    assert cli("run", "a.txt greets", "--id", "g").out == cli("run", "a.txt greets", "--id", "g").out
    assert len(server.requests) == 3
    cli("run", "something else", "--id", "g", "--json").assert_refused("in use")


def test_after_continues_a_conversation(cli, server):
    reads_and_proves(server)
    cli("run", "a.txt greets", "--id", "g")
    cli("run", "again", "--after", "g")
    assert "It says hello." in server.requests[3].text


def test_a_run_in_memory_offers_no_command(cli):
    result = cli("run", "x", "--store", ":memory:", "--max-tokens", 10)
    assert result.status == 4 and "cannot be resumed" in result.err and "goalagent resume" not in result.err


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_files_give_the_same_run_however_they_were_saved(cli, server, folder, saved):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    (folder / "task.md").write_bytes(saved("Count.\nCarefully.\n"))
    (folder / "schema.json").write_bytes(saved(json.dumps(schema, indent=1)))
    (folder / "condition.md").write_bytes(condition := saved("größe\nis counted\n"))
    server.script('{"n": 2}')
    options = ["--task-file", "task.md", "--output-schema", "schema.json", "--check", "true", "--judge", "none"]
    assert cli("run", "--condition-file", "condition.md", "--id", "a", *options).json == {"n": 2}
    assert cli("run", "-", "--id", "b", *options, input=condition).status == 0
    assert {(run.condition, run.task) for run in map(Goals().get, "ab")} == {
        ("größe\nis counted", "Count.\nCarefully.")
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "condition"),
        (["  "], "condition"),
        (["é" * 4001], "4,000"),
        (["x", "--condition-file", "a.txt"], "one condition"),
        (["--condition-file", "missing\x1b[2J"], "missing\\x1b[2J"),
        (["--condition-file", "utf16.txt"], "UTF-8"),
        (["--condition-file", "/dev/zero"], "limit"),
        (["-", "--task", "-"], "standard input"),
        (["x", "--task", "-"], "blank"),
        (["x", "--task", ""], "--task is blank"),
        (["x", "--model", "gpt"], "unknown model"),
        (["x", "--model", "anthropic:claude"], "ANTHROPIC_API_KEY"),
        (["x", "--judge", "none"], "--check"),
        (["x", "--check", "no-such-program"], "no-such-program"),
        (["x", "--max-cost", "1"], "--price"),
        (["x", "--price", "openai:other=1,2"], "openai:other"),
        (["x", "--price", "0,5,1,5"], "--price"),
        (["x", "--max-tokens", "nan"], "--max-tokens"),
        (["x", "--output-schema", "a.txt"], "a.txt"),
        (["x", "--workspace", "nowhere"], "nowhere"),
        (["x", "--store", "a.txt"], "a.txt"),
        (["x", "--id", "a b"], "not a valid id"),
        (["x", "--after", "nothing"], "nothing"),
        (["x", "--approve", "wirte_file"], "wirte_file"),
        (["x", "--allow", "all"], "shell"),
        (["x", "--worker", "cat", "--read-only"], "read-only"),
        (["x", "--detach"], "PostgreSQL"),
        (["x", "--detach", "--worker", "cat"], "--detach"),
        (["x", "--max-token", "1"], "--max-tokens"),
    ],
)
def test_bad_input_gets_one_line_and_spends_nothing(cli, server, folder, arguments, cause):
    (folder / "utf16.txt").write_text("the tests pass", "utf-16")
    cli("run", *arguments, input="").assert_refused(cause)
    assert server.requests == [] and Goals().list() == []
    assert (folder / "a.txt").read_text() == "hello world\n"


def test_text_from_models_and_files_stays_text(cli, server, folder):
    (folder / "a.txt").write_text(f"greeting {HOSTILE}")
    server.script([call("read_file", path="a.txt"), call("read_file", path=HOSTILE), call(HOSTILE)], HOSTILE)
    server.judge(proven(f"greeting {HOSTILE}", requirement=HOSTILE, reason=HOSTILE))
    for result in (cli("run", HOSTILE, "--id", "g"), cli("show", "g"), cli("list")):
        assert result.status == 0 and "[red]x[/red] [/oops] \\x1b]0;title\\x07" in result.out
        assert (result.out + result.err).replace("\n", "").isprintable()
    assert cli("show", "g", "--json").out.isascii()


def test_an_outside_worker_is_said_to_be_unmetered_and_is_resumed(cli, folder):
    options = ["--worker", "echo x >> log; echo Done", "--check", "test $(wc -l < log) = 2", "--judge", "none"]
    stopped = cli("run", "two lines", *options, "--max-attempts", 1)
    assert stopped.status == 4 and "not metered" in stopped.err
    assert cli(*stopped.offered("Go on")).out == "Done\n"


def test_tools_of_an_mcp_server_are_offered_again_on_resume(cli, server, folder):
    pytest.importorskip("mcp")
    (folder / "tools.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('tools')\n"
        "@server.tool()\n"
        "def weather() -> str:\n"
        "    return 'sunny all day'\n"
        "server.run()\n"
    )
    (folder / "mcp.json").write_text(
        json.dumps({"mcpServers": {"t": {"command": sys.executable, "args": ["tools.py"]}}})
    )
    server.script(lambda request: call(next(name for name in request.tools if "weather" in name)), "Sunny.")
    server.judge(proven("sunny all day"))
    stopped = cli("run", "the weather is known", "--mcp", "mcp.json", "--max-tokens", "1k")
    assert cli(*stopped.offered("Go on")).out == "Sunny.\n"


def test_a_run_can_go_on_with_another_model_which_is_remembered(cli, server):
    asked = []
    server.script(lambda request: asked.append(request["model"]) or Refusal(404, "no such model"))
    cli("run", "x", "--id", "g", "--model", "openai-chat:tpyo", "--price", "1,2", "--max-cost", 5)

    assert "--price" in cli("resume", "g", "--model", "openai-chat:typo").err
    cli("resume", "g", "--model", "openai-chat:typo", "--price", "1,2")
    cli("resume", "g")

    assert asked == ["tpyo", "typo", "typo"]
