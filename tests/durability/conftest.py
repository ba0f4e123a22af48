from tests.durability.fixtures import log, processes  # noqa: F401
