import ast
import subprocess
import sys
from pathlib import Path

import goalagent


def test_every_public_name_can_be_imported_and_is_known_to_type_checkers():
    stub = ast.parse(Path(goalagent.__file__).with_suffix(".pyi").read_text())
    declared = {alias.name for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names}

    assert declared == set(goalagent.__all__) == set(ast.literal_eval(stub.body[-1].value))
    assert [name for name in declared if getattr(goalagent, name) is None] == []


def test_importing_the_agent_loads_nothing_heavy():
    code = "import sys; from goalagent import Agent; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    heavy = {"openai", "anthropic", "pydantic", "jsonschema", "rich", "genai_prices", "dulwich", "torch", "psycopg"}
    assert heavy.isdisjoint(loaded)
