"""What OpenAI's two APIs share."""

import re
from hashlib import sha256
from typing import ClassVar

from goalagent.base.values import Json
from goalagent.models.hosted import HostedModel
from goalagent.models.messages import Request, ToolSpec

_REASONING = re.compile(r"o\d|gpt-([5-9]|\d\d\b)")
_FIXED_EFFORT = re.compile(r"-chat|-pro|-search|-deep-research|o1-mini|o1-preview")


class OpenAIModel(HostedModel):
    _sdk = "openai"
    _key_variables: ClassVar[tuple[str, ...]] = ("OPENAI_API_KEY",)
    _url_variable = "OPENAI_BASE_URL"
    _default_url = "https://api.openai.com/v1"

    @property
    def _at_openai(self) -> bool:
        return f".{self._host}".endswith(".api.openai.com")

    @property
    def _service_tier(self) -> str | None:
        """Left unsaid, it is the one in the project's settings, which may cost twice what the budget counts."""
        return "default" if self._at_openai else None

    @property
    def _reasons(self) -> bool:
        return bool(_REASONING.match(self.model))

    def _openai_effort(self, request: Request) -> str | None:
        return self._effort_for(request, understood=self._reasons and not _FIXED_EFFORT.search(self.model))


def function(tool: ToolSpec) -> dict[str, Json]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def cache_key(request: Request) -> str | None:
    """Routes a conversation's calls to one cache. A digest fits the field, and tells the provider nothing."""
    return request.conversation_id and sha256(request.conversation_id.encode(errors="replace")).hexdigest()[:32]


def flag_error(content: str, is_error: bool) -> str:
    """These APIs have no field for a failed result, so its text has to say so."""
    return f"Error: {content}" if is_error and not content.lower().startswith("error") else content
