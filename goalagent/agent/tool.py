"""Tools: functions that a model may call."""

import inspect
import re
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from types import MethodType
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
    tool's result; other calls see it from the next turn or, if the tool is `exclusive`, at once. `shared_since` is when
    the goal began to work beside others, as a Unix time; a root goal has none.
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
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidValueError(f"the tool {self.name} is a generator; have it return its whole result")
        self._options: dict[str, Any] = {"name": name, "description": description, "schema": schema}
        self.function = function
        self.repeatable = repeatable
        self.exclusive = exclusive
        self.approval = approval
        self.source = source
        self.__doc__ = inspect.getdoc(function)
        parameters = _parameters(function, self.name)
        self._context_name = next((p.name for p in parameters if _is_context(p.annotation)), None)
        self.takes_context = self._context_name is not None
        self._shape: Shape = (
            shape_of_parameters(self.name, [p for p in parameters if p.name != self._context_name])
            if schema is None
            else shape_of_schema(schema)
        )
        self.spec = ToolSpec(self.name, description or self.__doc__ or "", self._shape.schema)
        self._approval_parameters = self._check_approval()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        """`@tool` on a method gives each instance a tool of its own."""
        if (
            instance is None
            or not inspect.isfunction(self.function)
            or "." not in self.function.__qualname__.rpartition(">.")[2]
        ):
            return self
        flags: dict[str, Any] = {"repeatable": self.repeatable, "exclusive": self.exclusive, "approval": self.approval}
        return Tool(MethodType(self.function, instance), **self._options, **flags)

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

    async def needs_approval(self, arguments: dict[str, Any], context: ToolContext) -> bool:
        """Whether a call with these parsed arguments must wait for a person. A predicate gets those that it names."""
        if not callable(self.approval):
            return bool(self.approval)
        given: dict[str, Any] = {}
        for parameter in self._approval_parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= arguments
            elif _is_context(parameter.annotation) or parameter.name == self._context_name:
                given[parameter.name] = context
            elif parameter.name in arguments:
                given[parameter.name] = arguments[parameter.name]
        return bool(await call(self.approval, **given))

    def _check_approval(self) -> list[inspect.Parameter]:
        """A predicate that misnamed an argument would never see it, and so would let every call through."""
        if not callable(self.approval):
            return []
        parameters = _parameters(self.approval, self.name)
        known = [*self.spec.parameters.get("properties", ()), *filter(None, [self._context_name])]
        for each in parameters:
            if each.kind is not each.VAR_KEYWORD and each.name not in known and not _is_context(each.annotation):
                raise InvalidValueError(
                    f"the approval of {self.name} takes {each.name!r}, "
                    f"but the tool's arguments are {', '.join(known) or 'none'}"
                )
        return parameters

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
