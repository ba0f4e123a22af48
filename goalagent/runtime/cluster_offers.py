"""Which workers a goal is for, and the code that they have for it."""

import re
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from goalagent.base.errors import InvalidValueError
from goalagent.base.schemas import shape_of
from goalagent.base.values import encode
from goalagent.runtime.crew import Crew, Role
from goalagent.runtime.planning import code_for
from goalagent.runtime.settings import Recipe, Settings, StoredCheck
from goalagent.runtime.tree import Code

BUILT_IN = "built-in"
"""The queue of the agents that hold no code, which any worker can build from a run's recipe."""


class Offers:
    """An agent, as its workers know it. `offers` holds function checks and output types."""

    def __init__(self, crew: Crew, recipe: Recipe | None, name: str | None, offers: Iterable[Any]) -> None:
        # PostgreSQL cuts the name of a queue's channel short after this many.
        if name is not None and (not re.fullmatch(r"[A-Za-z0-9._-]{1,40}", str(name)) or name == BUILT_IN):
            raise InvalidValueError(
                f"an agent's name is up to 40 letters, digits, '.', '_' and '-', but not {BUILT_IN}: {name!r:.80}"
            )
        if isinstance(offers, str) or not isinstance(offers, Iterable):
            raise InvalidValueError(f"offers is a list of function checks and output types, not {offers!r:.80}")
        self._crew, self._recipe, self._name = crew, recipe, name
        self._types: list[Any] = []
        self._checks: dict[str | None, Any] = {}
        for each in offers:
            if isinstance(each, type) or hasattr(each, "__origin__") or not callable(each):
                self._types.append(each)
            elif self._checks.setdefault(called := StoredCheck.of(each).function, each) != each:
                raise InvalidValueError(f"two offered checks are called {called}; workers know them by name")

    @property
    def queue(self) -> str:
        """The agent's name or, if it has none, a digest of what it is made of."""
        if self._name:
            return self._name
        crew, recipe = self._crew, self._recipe
        if recipe and not (recipe.worker or recipe.tool_sources or self._checks or self._types):
            return BUILT_IN
        made_of = (
            [(name, _describe(role)) for name, role in (("", crew.main), *sorted(crew.named.items()))],
            [(tool.spec, tool.repeatable, bool(tool.approval)) for _, tool in sorted(crew.tools.items())],
            sorted(crew.own),
            sorted(map(str, self._checks)),
        )
        return f"agent-{blake2b(encode(made_of).encode(), digest_size=6).hexdigest()}"

    def require(self, settings: Settings, code: Code, output_type: Any) -> None:
        """Raises `InvalidValueError` for a goal that workers could not pursue as it was asked for."""
        for check in code.checks:
            if (name := StoredCheck.of(check).function) and self._checks.get(name) != check:
                raise InvalidValueError(
                    f"workers would lack the function check {name}: offer it with Agent(offers=[{name}]), "
                    "or use a command"
                )
        if output_type not in self._types and _has_validators(output_type):
            raise InvalidValueError(
                "workers would lack the validators of the output type, of which only the schema is stored: "
                "offer the type with Agent(offers=[...])"
            )
        # Its loop cannot be parked, so waiting parents could take every place that their children need.
        if settings.max_depth and any(role.model is None for role in (self._crew.main, *self._crew.named.values())):
            raise InvalidValueError("an outside worker cannot delegate on a cluster: pass spawner=Spawner(max_depth=0)")

    def code(self, id: str, settings: Settings) -> Code:
        """Raises `InvalidValueError` if a check is missing, since none may be skipped."""
        names = [each.function for each in settings.checks if each.function]
        if missing := [name for name in names if name not in self._checks]:
            raise InvalidValueError(f"its agent does not offer the function check {', '.join(missing)}")
        output_type = next((each for each in self._types if shape_of(each).schema == settings.output_schema), None)
        return code_for(id, settings, self._crew, tuple(self._checks[name] for name in names), output_type, None)


def _describe(role: Role) -> object:
    judge = role.evaluator
    return (
        role.model.name if role.model else getattr(role.worker, "source", None) or type(role.worker).__name__,
        role.judge_model.name if role.judge_model else getattr(judge, "__name__", type(judge).__name__),
        role.instructions,
        role.tools and sorted(role.tools),
    )


def _has_validators(output_type: Any) -> bool:
    if output_type is None or isinstance(output_type, dict):
        return False
    from pydantic import TypeAdapter

    return bool(re.search("'function-(before|after|wrap|plain)'", repr(TypeAdapter(output_type).core_schema)))
