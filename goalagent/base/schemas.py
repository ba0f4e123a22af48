"""Checking a model's JSON against a Python type or a JSON Schema. The validators are imported on first use."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any

from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json, copy_payload, encode, json_copy

_MOST_ERRORS = 10


@dataclass(frozen=True, slots=True)
class Shape:
    """A JSON Schema, and a function that makes a Python value of JSON that fits, or raises `InvalidValueError`."""

    schema: dict[str, Json]
    validate: Callable[[Json], Any]


def shape_of(kind: Any) -> Shape:
    """The shape of a JSON Schema, or of any type that pydantic knows."""
    if not isinstance(kind, dict):
        return _shape_of_class(kind) if isinstance(kind, type) else _shape_of_type(kind)
    from jsonschema.validators import validator_for

    if kind and not kind.keys() & validator_for(kind).VALIDATORS.keys():
        raise InvalidValueError(
            f'{kind!r:.80} has no JSON Schema keyword; write {{"type": "object", "properties": ...}}'
        )
    return shape_of_schema(kind)


def shape_of_schema(schema: dict[str, Json]) -> Shape:
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    schema = copy_payload(schema, "a JSON Schema")
    dialect = jsonschema.validators.validator_for(schema)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InvalidValueError(f"not a valid JSON Schema: {error.json_path}: {error.message}") from None
    validator = dialect(schema, registry=Registry())  # An empty registry fetches no remote $ref.

    def validate(value: Json) -> Json:
        try:
            errors = list(islice(validator.iter_errors(value), _MOST_ERRORS))
        except Unresolvable as error:
            raise InvalidValueError(f"the schema refers to something that it does not hold: {error}") from None
        if errors:
            raise InvalidValueError("; ".join(f"{error.json_path}: {error.message[:300]}" for error in errors))
        return json_copy(value)

    return Shape(schema, validate)


def shape_of_parameters(name: str, parameters: list[inspect.Parameter]) -> Shape:
    """The shape of a function's keyword arguments."""
    import pydantic

    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise InvalidValueError(
                f"the tool {name} cannot take {parameter.name!r}: name each parameter, or give schema="
            )
        # Aliases let a parameter be called `schema`, `json` or `_x`, which a pydantic field cannot.
        default = ... if parameter.default is parameter.empty else parameter.default
        alias = pydantic.Field(alias=parameter.name)
        fields[f"p{number}"] = (Annotated[parameter.annotation, alias], default)
    try:
        model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
    except pydantic.PydanticUserError as error:
        raise InvalidValueError(f"the tool {name} has a parameter that JSON cannot carry: {error.message}") from None
    shape, names = _shape_of_type(model), [parameter.name for parameter in parameters]
    return Shape(shape.schema, lambda value: dict(zip(names, vars(shape.validate(value)).values(), strict=True)))


def _shape_of_type(kind: Any) -> Shape:
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """Titles repeat the names, and would be paid for in every request."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=Untitled)
    except pydantic.PydanticUserError as error:
        raise InvalidValueError(f"{kind!r} cannot be described as JSON: {error.message}") from None
    schema.pop("title", None)

    def validate(value: Json) -> Any:
        try:
            return adapter.validate_json(encode(value))
        except pydantic.ValidationError as error:
            problems = error.errors()[:_MOST_ERRORS]
            raise InvalidValueError(
                "; ".join(f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['msg']}" for each in problems)
            ) from None

    return Shape(schema, validate)


_shape_of_class = lru_cache(maxsize=256)(_shape_of_type)  # A service asks for the same output type in every request.


def _plain(value: Any) -> Any:
    return dict(value) if callable(getattr(value, "keys", None)) else str(value)  # A database's row, say.


def to_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    from pydantic_core import PydanticSerializationError, to_json

    try:
        return to_json(value, fallback=_plain, inf_nan_mode="strings").decode()
    except PydanticSerializationError:  # The call has had its effect, so it must not look as if it had failed.
        return str(value)
