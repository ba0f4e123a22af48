"""Fitting a JSON Schema to the subset that a provider can enforce."""

from goalagent.base.values import Json

_ALWAYS = {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "$defs"}
_NOTES = {"title", "description"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
# Without these, a schema would no longer say what shape the value has.
_STRUCTURAL = {"oneOf", "allOf", "not", "if", "prefixItems", "patternProperties", "definitions"}
_DEEPEST = 10
_MOST_PROPERTIES, _MOST_ENUM_VALUES = 5000, 1000
_MOST_OPTIONAL, _MOST_UNIONS = 24, 16


class _UnenforceableError(Exception):
    pass


def enforceable(schema: dict[str, Json], vendor: str) -> tuple[dict[str, Json] | None, bool]:
    """The schema as `openai` or `anthropic` can enforce it, if at all, and whether that says all that it said.

    Objects are closed, and constraints that the vendor rejects are left out.
    """
    fitting = _Fitting(schema, openai=vendor == "openai")
    try:
        fitted = fitting.fit(schema, 0, ())
    except _UnenforceableError:
        return None, False
    if fitted.get("type") != "object" or "anyOf" in fitted or not fitting.within_limits():
        return None, False
    return fitted, fitting.whole


class _Fitting:
    def __init__(self, root: dict[str, Json], *, openai: bool) -> None:
        self.whole = True
        self._definitions = root.get("$defs", {})
        self._openai = openai
        self._kept = _ALWAYS | _NOTES | (_BOUNDS if openai else set())
        self._properties = self._optional = self._unions = self._enum_values = 0

    def within_limits(self) -> bool:
        if self._openai:
            return not self._optional and self._enum_values <= _MOST_ENUM_VALUES
        return self._optional <= _MOST_OPTIONAL and self._unions <= _MOST_UNIONS

    def fit(self, node: Json, depth: int, inside: tuple[str, ...]) -> dict[str, Json]:
        """Fit one node. References are written out in place, so a recursive schema is not enforced."""
        if not isinstance(node, dict) or _STRUCTURAL & node.keys():
            raise _UnenforceableError
        if depth > _DEEPEST or self._properties > _MOST_PROPERTIES:
            raise _UnenforceableError
        if "$ref" in node:
            name = node["$ref"].removeprefix("#/$defs/")
            if name in inside or not isinstance(self._definitions.get(name), dict):
                raise _UnenforceableError
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return self.fit(self._definitions[name] | beside, depth, (*inside, name))
        fitted = {key: value for key, value in node.items() if key in self._kept and key != "$defs"}
        self.whole &= node.keys() <= self._kept
        types = node.get("type", [])
        self._enum_values += len(node.get("enum", ()))
        self._unions += "anyOf" in node or (isinstance(types, list) and len(types) > 1)
        if "anyOf" in node:
            fitted["anyOf"] = [self.fit(option, depth, inside) for option in node["anyOf"]]
        elif not types:
            raise _UnenforceableError
        if "array" in types:
            fitted["items"] = self.fit(node.get("items"), depth + 1, inside)
        if "object" in types:
            fitted |= self._close(node, depth, inside)
        return fitted

    def _close(self, node: dict[str, Json], depth: int, inside: tuple[str, ...]) -> dict[str, Json]:
        properties, required = node.get("properties", {}), set(node.get("required", ()))
        # Closing a free-form map would leave an object that can hold nothing.
        if node.get("additionalProperties", not properties) is not False or not required <= properties.keys():
            raise _UnenforceableError
        self._properties += len(properties)
        self._optional += len(properties.keys() - required)
        fitted = {name: self.fit(child, depth + 1, inside) for name, child in properties.items()}
        return {"properties": fitted, "additionalProperties": False}
