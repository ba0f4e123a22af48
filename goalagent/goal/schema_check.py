"""Checking the answer against a JSON Schema."""

from dataclasses import dataclass

import msgspec

from goalagent.base.errors import InvalidValueError
from goalagent.base.schemas import shape_of_schema
from goalagent.base.text import unwrap_json
from goalagent.base.values import Json
from goalagent.goal.check_results import CheckResult
from goalagent.goal.reading import read_evidence


@dataclass(frozen=True, slots=True)
class SchemaCheck:
    """Passes if the answer is JSON that fits `schema`. A schema that is not valid raises `InvalidValueError`."""

    schema: dict[str, Json]

    def __post_init__(self) -> None:
        if not isinstance(self.schema, dict):
            raise InvalidValueError(f"a JSON Schema is a dict, not {type(self.schema).__name__}")
        object.__setattr__(self, "schema", shape_of_schema(self.schema).schema)

    @property
    def name(self) -> str:
        return "the answer fits its schema"

    def run(self, evidence: Json) -> CheckResult:
        answer = ""
        try:
            answer = unwrap_json(read_evidence(evidence).answer)
            shape_of_schema(self.schema).validate(msgspec.json.decode(answer))
        except InvalidValueError as error:
            problem = f"the answer does not fit: {error}"
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            problem = f"the answer must be JSON and nothing else: {error if answer else 'there is no answer'}"
        else:
            return CheckResult(self.name, True)
        return CheckResult(self.name, False, f"schema: {msgspec.json.encode(self.schema).decode()}\n{problem}")
