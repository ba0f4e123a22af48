"""Tools: functions that a model may call."""

import inspect
import re
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints, overload

from goalagent.base.calls import call
from goalagent.base.errors import InvalidValueError, ToolError
from goalagent.base.schemas import Shape, shape_of_parameters, shape_of_schema, to_text
from goalagent.base.values import Json
from goalagent.models.messages import ToolSpec

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, slots=True)
class ToolContext:
    """What a tool may know of its call. Declare a parameter of this type to receive it; the model never sees it.

    `context` is the value given to `pursue`. `key` is unique to this call and the same when the call is replayed, so
    it can serve as an idempotency key. `notes` belongs to this goal, and what a tool puts in it is stored with the
    tool's result. `shared_since` is when the goal began to work beside others, as a Unix time; a root goal has none.
    """

    goal_id: str = ""
    key: str = ""
    context: Json = None
    notes: MutableMapping[str, str] = field(default_factory=dict)
    shared_since: float | None = None


class Tool:
    """A function, with what a model needs in order to call it. It can still be called as the plain function.

    The parameters come from the function's type hints, or from `schema`, a JSON Schema for its keyword arguments.

    - `repeatable`: running it twice does no harm, so a call that a crash cut off is run again.
    - `exclusive`: it runs alone, in the order given, where other calls of one turn run side by side.
    - `approval`: true, or a function of the arguments, to wait for a person's consent before a call.
    - `source`: where a tool that was not written in Python came from, such as an MCP file, so that a run can name it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        schema: dict[str, Json] | None = None,
        repeatable: bool = False,
        exclusive: bool = False,
        approval: bool | Callable[..., Any] = False,
        source: str | None = None,
    ) -> None:
        if not callable(function):
            raise InvalidValueError(f"a tool is a function, not {function!r:.80}")
        self.name: str = name or getattr(function, "__name__", "")
        if not _NAME.fullmatch(self.name):
            raise InvalidValueError(f"{self.name!r} cannot name a tool: give name= up to 64 letters, digits, _ and -")
        self.function = function
        self.repeatable = repeatable
        self.exclusive = exclusive
        self.approval = approval
        self.source = source
        self.__doc__ = inspect.getdoc(function)
        parameters = _parameters(function, self.name)
        self._context_name = next((p.name for p in parameters if _is_context(p.annotation)), None)
        self._shape: Shape = (
            shape_of_parameters(self.name, [p for p in parameters if p.name != self._context_name])
            if schema is None
            else shape_of_schema(schema)
        )
        self.spec = ToolSpec(self.name, description or self.__doc__ or "", self._shape.schema)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def parse(self, arguments: dict[str, Json] | str) -> dict[str, Any]:
        """The function's keyword arguments for a model's call. Raises `ToolError` with what is wrong."""
        if isinstance(arguments, str):
            raise ToolError(f"The arguments of {self.name} must be one JSON object, but were: {arguments[:200]}")
        try:
            return dict(self._shape.validate(arguments))
        except InvalidValueError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        """Whether a call with these parsed arguments must wait for a person. A predicate gets those that it names."""
        if not callable(self.approval):
            return self.approval
        wanted = inspect.signature(self.approval).parameters
        defaults = inspect.signature(self.function).parameters.values()
        given = {p.name: p.default for p in defaults if p.default is not p.empty} | arguments
        if any(p.kind is p.VAR_KEYWORD for p in wanted.values()):
            return bool(await call(self.approval, **given))
        if len(wanted) == 1 and not wanted.keys() & (given.keys() | self.spec.parameters.get("properties", {}).keys()):
            return bool(await call(self.approval, given))
        return bool(await call(self.approval, **{name: given[name] for name in wanted if name in given}))

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> str:
        """Call the function with parsed arguments, and give its result as text."""
        if self._context_name:
            arguments = {**arguments, self._context_name: context}
        return to_text(await call(self.function, **arguments))


def _is_context(annotation: Any) -> bool:
    return annotation is ToolContext or ToolContext in get_args(annotation)


def _parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    source = inspect.unwrap(getattr(function, "func", function))
    try:
        hints = get_type_hints(source if inspect.isroutine(source) else type(source).__call__, include_extras=True)
    except NameError as error:
        raise InvalidValueError(f"a type hint of the tool {name} cannot be resolved: {error}") from None
    return [p.replace(annotation=hints.get(p.name, Any)) for p in inspect.signature(function).parameters.values()]


@overload
def tool(function: Callable[..., Any], /, **options: Any) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    schema: dict[str, Json] | None = None,
    repeatable: bool = False,
    exclusive: bool = False,
    approval: bool | Callable[..., Any] = False,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a `Tool` of a sync or async function. Its docstring is what the model reads."""
    if function is None:
        return lambda function: Tool(function, **options)
    return Tool(function, **options)
