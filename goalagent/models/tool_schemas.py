"""Rewording a tool's schema where the providers would reject it, and with it every request that offers the tool.

A call's arguments are still validated against the schema as it was written.
"""

from collections.abc import Iterator

from goalagent.base.values import Json, encode
from goalagent.models.messages import ToolSpec

_BRANCHING = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_TOP = (*_BRANCHING, "$ref", "enum", "const", "not")
_HOLDS_SCHEMAS = {*_BRANCHING, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else", "contains"}
_NAMES_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def acceptable(tool: ToolSpec) -> ToolSpec:
    """The tool with a plain object at the top of its schema. What stood there besides moves to its description."""
    schema = _with_items(tool.parameters)
    moved = {key: schema.pop(key) for key in _NOT_AT_THE_TOP if key in schema}
    properties = schema.pop("properties", {})
    for name, options in _branch_properties(moved, schema).items():
        properties.setdefault(name, options[0] if len(options) == 1 else {"anyOf": options})
    schema.pop("type", None)
    description = f"{tool.description}\n{encode(moved)}".lstrip() if moved else tool.description
    return ToolSpec(tool.name, description, {"type": "object", "properties": properties} | schema)


def _with_items(node: Json) -> Json:
    """A copy in which every array has `items`, for OpenAI, and tuples are in the 2020-12 form, for Anthropic."""
    if isinstance(node, list):
        return list(map(_with_items, node))
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    if isinstance(copy.get("items"), list):
        copy["prefixItems"] = copy.pop("items")
    if "array" in copy.get("type", ()):
        copy.setdefault("items", {})
    for key in copy.keys() & _HOLDS_SCHEMAS:
        copy[key] = _with_items(copy[key])
    for key in copy.keys() & _NAMES_SCHEMAS:
        copy[key] = {name: _with_items(child) for name, child in copy[key].items()}
    return copy


def _branch_properties(top: dict[str, Json], root: dict[str, Json]) -> dict[str, list[Json]]:
    """Each property that any branch has, with the different schemas that they give it."""
    found: dict[str, list[Json]] = {}
    for branch in _branches(top, root, set()):
        for name, child in branch.get("properties", {}).items():
            if child not in found.setdefault(name, []):
                found[name].append(child)
    return found


def _branches(node: Json, root: dict[str, Json], followed: set[str]) -> Iterator[dict[str, Json]]:
    if not isinstance(node, dict):
        return
    yield node
    for key in _BRANCHING:
        for option in node.get(key, ()):
            yield from _branches(option, root, followed)
    if (reference := node.get("$ref")) and reference not in followed:
        followed.add(reference)
        holder, _, name = reference.removeprefix("#/").partition("/")
        yield from _branches(root.get(holder, {}).get(name), root, followed)
