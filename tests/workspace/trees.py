"""Making and reading small trees of files."""

import os
import shutil
import subprocess

import pytest

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def make(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def contents(root):
    """Every file and link, with its mode."""
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            os.readlink(path) if path.is_symlink() else path.read_bytes(),
        )
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def git(root, *arguments, stdin=None):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.run(["git", *settings, *arguments], cwd=root, input=stdin, capture_output=True, check=True).stdout


def commit_all(root):
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "start")
