"""What a check found."""

from dataclasses import dataclass

from goalagent.base.text import one_line
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json

NOT_YET_EXIT_CODE = 75


@dataclass(frozen=True, slots=True)
class CheckResult:
    """`exit_code` is `None` for a function, and for a command that was stopped.

    `state` is what the check wants back in its later runs. `usage` is what a function says that it spent.
    """

    name: str
    passed: bool
    output: str = ""
    exit_code: int | None = None
    not_yet: bool = False
    state: Json = None
    usage: Usage = NO_USAGE

    @property
    def summary(self) -> str:
        """The exit status, and the last line of output."""
        status = "passed" if self.passed else "not yet" if self.not_yet else "failed"
        if self.exit_code is not None:
            status = f"exit status {self.exit_code}"
        last = one_line(self.output.rstrip().rpartition("\n")[2])
        return f"{status}: {last}" if last else status

    def said(self, verb: str) -> str:
        """A clause for a reason, such as "the check X failed (exit status 1: 2 failed)"."""
        detail = self.summary if self.exit_code is not None else self.summary.partition(": ")[2]
        return f"the check {one_line(self.name)} {verb}" + (f" ({detail})" if detail else "")
