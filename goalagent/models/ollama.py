"""Ollama, through its OpenAI-compatible API."""

from contextlib import suppress
from urllib.parse import urlsplit

from goalagent.models.ollama_window import PORT
from goalagent.models.openai_chat import OpenAIChatModel


class OllamaModel(OpenAIChatModel):
    """A model served by Ollama, `ollama:NAME`. It has no price by default. See `HostedModel` for the options."""

    provider = "ollama"
    _key_variables = ("OLLAMA_API_KEY",)
    _url_variable = "OLLAMA_HOST"
    _default_url = f"http://127.0.0.1:{PORT}"

    @property
    def _at_ollama(self) -> bool:
        return True

    @property
    def _reasons(self) -> bool:
        return False  # Whatever it is called here, it is not OpenAI's model.

    def _needs_key(self) -> bool:
        return self._host == "ollama.com"

    def _check_url(self, url: str) -> str:
        """Accept what Ollama does: a URL, or a host, a port or both."""
        if "://" not in url:
            with suppress(ValueError):
                parts = urlsplit(f"//127.0.0.1{url}" if url.startswith(":") else f"//{url}")
                netloc = parts.netloc if parts.port else f"{parts.netloc}:{PORT}"
                url = "https://ollama.com" if url == "ollama.com" else f"http://{netloc}{parts.path}"
        # The address that a server listens on for everyone is not one that every system can connect to.
        return super()._check_url(url.replace("//0.0.0.0", "//127.0.0.1")).removesuffix("/v1") + "/v1"
