import pytest

from tests.cli.driving import Cli
from tests.cli.server import MODEL, Server


@pytest.fixture
def server(monkeypatch):
    """The scripted server, as the default model."""
    with Server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("GOALAGENT_MODEL", MODEL)
        yield server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, which holds a.txt."""
    (folder := tmp_path / "work").mkdir()
    (folder / "a.txt").write_text("hello world\n")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def cli(server, folder):
    with Cli() as cli:
        yield cli
