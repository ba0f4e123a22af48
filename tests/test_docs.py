"""Every Python example in the manual runs, and prints what the page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python( no-run)?\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
BREAK = "--- end of example ---"


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    blocks = BLOCK.findall(page.read_text())
    for _, code, _ in blocks:
        compile(code, page.name, "exec")
    runnable = [(code, output) for skipped, code, output in blocks if not skipped]
    if not runnable:
        return
    (tmp_path / "page.py").write_text("".join(f"{code}\nprint({BREAK!r})\n" for code, _ in runnable))
    (folder := tmp_path / "work").mkdir()

    done = subprocess.run([sys.executable, tmp_path / "page.py"], cwd=folder, capture_output=True, text=True)

    if missing := re.search(r"(MissingExtraError|ModuleNotFoundError): .*", done.stderr):
        pytest.skip(missing[0])
    assert done.returncode == 0, done.stderr
    for (_, expected), printed in zip(runnable, done.stdout.split(f"{BREAK}\n"), strict=False):
        assert not expected or printed == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []
