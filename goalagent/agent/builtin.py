"""The tools that a workspace offers. Their docstrings go to the model on every turn, so they are short."""

from contextvars import ContextVar
from functools import lru_cache

from goalagent.agent.tool import Tool, ToolContext
from goalagent.base.errors import InvalidValueError, TooLargeError, ToolError
from goalagent.workspace import search
from goalagent.workspace.files import Files
from goalagent.workspace.workspace import Workspace

COMMAND_SECONDS = 600
MAX_COMMAND_SECONDS = 3600
RUN_COMMAND = "run_command"

current_author: ContextVar[tuple[str, str] | None] = ContextVar("goalagent_author", default=None)
"""The workspace's root and the first snapshot of the run on whose record the file tools' writes go."""


def workspace_tools(workspace: Workspace) -> list[Tool]:
    """The file and command tools that the workspace's settings allow."""
    return list(_build(workspace))


@lru_cache(maxsize=32)
def _build(workspace: Workspace) -> tuple[Tool, ...]:
    def files(context: ToolContext) -> Files:
        folder, (root, run) = workspace.folder(), current_author.get() or ("", "")

        def write(path: str, content: bytes, mode: int | None) -> None:
            from goalagent.workspace.authorship import open_authorship  # Loads dulwich.

            with open_authorship(folder, run) as authorship:
                authorship.write(path, content, mode)

        return Files(folder, context.notes, context.shared_since, write if root == folder.root else None)

    def read_file(context: ToolContext, path: str, offset: int = 1, limit: int = 2000) -> str:
        """Read a text file. offset and limit count lines."""
        return files(context).read(path, offset, limit)

    def list_files(path: str = ".") -> str:
        """List the files under a folder."""
        return search.list_files(workspace.folder(), path)

    def search_files(pattern: str, path: str = ".") -> str:
        """Find the lines in files that match a regex."""
        return search.search_files(workspace.folder(), pattern, path)

    def write_file(context: ToolContext, path: str, content: str) -> str:
        """Create a file, or replace all its content."""
        return files(context).write(path, content)

    def edit_file(context: ToolContext, path: str, old: str, new: str) -> str:
        """Replace old with new in a file. old must match exactly once."""
        return files(context).edit(path, old, new)

    async def run_command(command: str, timeout_seconds: int = COMMAND_SECONDS) -> str:
        """Run a shell command in the workspace. Background processes end with it."""
        seconds = min(timeout_seconds, MAX_COMMAND_SECONDS)
        try:
            result = await workspace.run(command, timeout_seconds=seconds)
        except (InvalidValueError, TooLargeError) as error:
            raise ToolError(str(error)) from None
        ending = f"timed out after {seconds} s" if result.timed_out else f"exit code {result.exit_code}"
        report = f"{ending}\n{result.output}".rstrip()
        if result.exit_code != 0:
            raise ToolError(report)
        return report

    tools = [Tool(function, repeatable=True) for function in (read_file, list_files, search_files)]
    if not workspace.read_only:
        tools += [Tool(write_file, exclusive=True), Tool(edit_file, exclusive=True)]
    if workspace.shell:
        tools.append(Tool(run_command, exclusive=True))
    return tuple(tools)
