import pytest

from tests.models.provider import APIS, Provider


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.stop()


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture(autouse=True)
def no_ollama_settings(monkeypatch):
    for name in ("OLLAMA_HOST", "OLLAMA_CONTEXT_LENGTH"):
        monkeypatch.delenv(name, raising=False)
