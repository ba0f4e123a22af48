import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from goalagent.base.text import KEY_VARIABLES

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])
settings.load_profile("quick")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path_factory, monkeypatch):
    """No test sees the user's keys or store."""
    for name in (*KEY_VARIABLES, "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOALAGENT_MODEL", "GOALAGENT_STORE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GOALAGENT_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def test_data():
    """The folder with `provider-recordings`, `judge-cases` and `junit-reports`."""
    if "GOALAGENT_TEST_DATA" not in os.environ:
        pytest.skip("GOALAGENT_TEST_DATA is not set")
    return Path(os.environ["GOALAGENT_TEST_DATA"])
