import shutil

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goalagent.base.errors import InvalidValueError
from goalagent.workspace.search import list_files
from goalagent.workspace.workspace import Workspace
from tests.workspace.trees import git, make, needs_git


def test_settings_survive_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = Workspace(".", protect=["./tests/"], hide="secret", shell=True)
    assert workspace.root == str(tmp_path.resolve())
    assert msgspec.json.decode(msgspec.json.encode(workspace), type=Workspace) == workspace
    assert Workspace(**msgspec.to_builtins(workspace)) == workspace


def test_a_missing_folder_is_one_clear_error(tmp_path):
    with pytest.raises(InvalidValueError, match="nope does not exist"):
        Workspace(tmp_path / "nope")
    with pytest.raises(InvalidValueError, match="is not a folder"):
        Workspace(make(tmp_path, {"file": ""}) / "file")
    stored = msgspec.json.encode(Workspace(make(tmp_path / "gone", {})))
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(InvalidValueError, match="gone does not exist"):
        msgspec.json.decode(stored, type=Workspace).describe()


@pytest.mark.parametrize(
    "glob",
    [
        *("tests", "tests/", "./tests/**", "./tests", "/tests", "tests/*", " tests/ ", "**/unit/*.py", "a.py"),
        *("tests\\unit", ".\\tests\\", "{root}/tests", "{root}/tests/**/*.py", "src/../tests", "tests//unit"),
    ],
)
def test_globs_as_users_type_them(tmp_path, glob):
    folder = Workspace(tmp_path, protect=[glob.format(root=tmp_path)]).folder()
    assert folder.protects("tests/unit/a.py")
    assert not folder.protects("src/tests.py")


def test_globs_may_be_anchored_negated_or_real_names(tmp_path):
    make(tmp_path, {"app/[id]/page.js": ""})
    workspace = Workspace(tmp_path, protect=["./a.lock", "tests/**", "!tests/new.py", "app/[id]"])
    paths = ["a.lock", "sub/a.lock", "tests/old.py", "tests/new.py", "app/[id]/page.js"]
    assert [workspace.folder().protects(path) for path in paths] == [True, False, True, False, True]
    assert Workspace(**msgspec.to_builtins(workspace)) == workspace


@pytest.mark.parametrize("glob", ["", "../tests", "{outside}", "a\nb", 3])
def test_a_glob_that_could_match_nothing_is_refused(tmp_path, glob):
    glob = glob.format(outside=make(tmp_path / "other", {})) if isinstance(glob, str) else glob
    with pytest.raises(InvalidValueError, match="pattern"):
        Workspace(make(tmp_path / "work", {}), protect=[glob])


def test_what_is_hidden_by_default(tmp_path):
    folder = Workspace(tmp_path, hide=["!ca.pem"]).folder()
    hidden = [".env", "a/.env.local", ".ENV", "prod.env", "id_rsa", "tls/site.key", "a.pem", ".ssh/config"]
    visible = [".env.example", ".env.local.sample", "example.env", "id_rsa.pub", ".env/bin/python", "env.py", "ca.pem"]
    assert [path for path in hidden + visible if folder.hides(path)] == hidden


def test_instructions_come_from_agents_md(tmp_path):
    root = make(tmp_path / "work", {".env": "KEY=1"})
    assert Workspace(root).instructions() == ""
    for target in (root / ".env", make(tmp_path, {"outside": "text"}) / "outside"):
        (root / "AGENTS.md").symlink_to(target)
        assert Workspace(root).instructions() == ""
        (root / "AGENTS.md").unlink()
    assert Workspace(make(root, {"AGENTS.md": "\ufeffOne.\r\nTwo.\r\n"})).instructions() == "One.\nTwo."
    assert "characters cut" in Workspace(make(root, {"AGENTS.md": "x" * 100_000})).instructions()


PATHS = ["a.x", "b", "ab/a", "ab/b.x", "a/b/a", "a/b/b/a.x", "a/ab", "a/a/b", "ab/a b", "a/*"]
NAMES = st.sampled_from(["a", "b", "ab", "*", "**", "*.x", "a*", "?", "[ab]", "[!a]", "[^b]*", "a\\ b", "\\*", "#a"])
RULES = st.lists(
    st.tuples(
        st.sampled_from(["", "", "!"]),
        st.sampled_from(["", "/"]),
        st.lists(NAMES, min_size=1, max_size=3).map("/".join),
        st.sampled_from(["", "", "/", " "]),
    ).map("".join),
    max_size=4,
)


@needs_git
@settings(max_examples=200)
@given(top=RULES, inner=RULES, end=st.sampled_from(["\n", "\r\n"]))
def test_exactly_what_git_ignores_is_left_out(tmp_path, top, inner, end):
    make(tmp_path, dict.fromkeys(PATHS, "") | {".gitignore": end.join(top), "a/.gitignore": end.join(inner)})
    if not (tmp_path / ".git").exists():
        git(tmp_path, "init")
    expected = git(tmp_path, "ls-files", "--others", "--exclude-standard").decode().splitlines()
    listed = list_files(Workspace(tmp_path).folder(), ".")
    assert ([] if listed.startswith("No files") else listed.splitlines()) == sorted(expected)


def test_a_pathological_ignore_pattern_is_harmless(tmp_path):
    make(tmp_path, {".gitignore": "*a" * 30 + "*b", "a" * 200: ""})
    assert "a" * 200 in list_files(Workspace(tmp_path).folder(), ".")


def test_the_description_names_patterns_that_match_nothing(tmp_path):
    make(tmp_path, {".gitignore": "data/", "data/a.csv": "", "src/tests/t.py": "", "node_modules/tset/x": ""})
    assert "nothing" not in Workspace(tmp_path, protect=["tests/", "!none"], hide=["*.csv"]).describe()
    line = Workspace(tmp_path, protect=["tests/", "tset/"], hide=["*.cvs"]).describe()
    assert line.endswith("; nothing matches the protect pattern tset/; nothing matches the hide pattern *.cvs")
