"""What the workers for all frameworks share: the budget, the stored conversation and provider errors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from goalagent.agent.session import UNLISTED, Session
from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json
from goalagent.integrations.hearsay import listeners, tell
from goalagent.integrations.purse import Purse, account_of, check_prices, paying
from goalagent.integrations.wire import watch
from goalagent.models.asking import Meter, current_meter
from goalagent.models.messages import Reply, Request, UserMessage
from goalagent.models.model import LanguageModel, Price

_SDKS = ("openai", "anthropic", "httpx")


class History:
    """An agent's conversation in its own form. Each `keep` stores only what has changed since the last."""

    def __init__(self, session: Session, worker: "FrameworkWorker") -> None:
        self._session, self._dump, self._kind = session, worker.dump, worker.framework
        stored: list[Json] = []
        self.speaker: str | None = None
        """Which of several agents had the conversation last."""
        for kind, start, added, self.speaker in session.kept:
            if kind != self._kind:
                raise InvalidValueError(f"{session.goal_id} began with a worker for {kind}, and needs it to go on")
            stored[start:] = added
        self.messages: list[Any] = worker.load(stored)
        self.opening = session.message if stored else _opening(session)
        """What to add as the user's next message. It is blank where the agent only has to go on."""

    def added(self, messages: Sequence[Any]) -> Sequence[Any]:
        """What `messages` adds to the conversation, or nothing if it rewrites it."""
        count = len(self.messages)
        return messages[count:] if list(messages[:count]) == self.messages else ()

    def keep(self, messages: Sequence[Any]) -> None:
        """Call this where every tool call in `messages` has its result."""
        known, self.messages = self.messages, list(messages)
        start = len(known)
        if self.messages[:start] != known:
            pairs = enumerate(zip(known, self.messages, strict=False))
            start = next((index for index, (old, new) in pairs if old != new), len(self.messages))
        elif start == len(self.messages):
            return
        self._session.keep([self._kind, start, self._dump(self.messages[start:]), self.speaker])


def _opening(session: Session) -> str:
    """The agent keeps its own system prompt, so ours opens the conversation, with that of any earlier goal."""
    spoken = session.transcript
    answered = max((index + 1 for index, each in enumerate(spoken) if not isinstance(each, UserMessage)), default=0)
    earlier = [f"{'User' if isinstance(each, UserMessage) else 'You'}: {each.text}" for each in spoken[:answered]]
    return "\n\n".join([session.instructions, *earlier, session.message])


class FrameworkWorker(ABC):
    """An `OutsideWorker`. `prices` gives, by model name, the prices that are not known."""

    framework: ClassVar[str]

    def __init__(self, tool_names: Collection[str], prices: Mapping[str, Price] | None) -> None:
        self.tool_names = frozenset({*tool_names, UNLISTED})
        self._prices = check_prices(prices)

    @abstractmethod
    def dump(self, messages: list[Any]) -> list[Json]: ...

    @abstractmethod
    def load(self, stored: list[Json]) -> list[Any]: ...

    @abstractmethod
    async def converse(self, session: Session, purse: Purse, history: History) -> tuple[str, Sequence[Any]]:
        """Run the agent to its answer. Returns that, and the whole conversation."""

    async def attempt(self, session: Session) -> str:
        prices, account = {**session.prices, **self._prices}, account_of(session.store, session.root_id)
        purse, history = Purse(session, prices, session.needs_price, account), History(session, self)
        token = current_meter.set(_once(current_meter.get(), purse))
        try:
            with watch(purse):
                answer, messages = await self.converse(session, purse, history)
        except Exception as error:
            if purse.failure and _is_from_a_provider(error):
                raise purse.failure from None  # An SDK's own error can hold a key.
            raise
        finally:
            current_meter.reset(token)
            await purse.close()
        # Nothing is awaited from here on, so the conversation is never stored with its answer left out.
        history.keep(messages)
        return answer


def _once(meter: Meter | None, purse: Purse) -> Meter | None:
    """A tool may ask one of our own models, which the goal's meter already pays for."""

    async def call(model: LanguageModel, request: Request) -> Reply:
        assert meter is not None
        with paying(purse.outer):
            reply: Reply = await meter(model, request)
        tell(listeners.get(), reply.message)
        return reply

    return call if meter else None


def _is_from_a_provider(error: BaseException | None) -> bool:
    if error is None:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_from_a_provider, error.exceptions))
    from_sdk = any(kind.__module__.startswith(_SDKS) for kind in type(error).__mro__)
    return from_sdk or hasattr(error, "status_code") or _is_from_a_provider(error.__cause__)


def no_approvals(framework: str) -> InvalidValueError:
    return InvalidValueError(
        f"the {framework} agent paused for an approval or a deferred result, which a goal cannot pass on to it: "
        "answer it inside the agent, or take the tool away"
    )


def without(options: dict[str, Any], *ours: str) -> dict[str, Any]:
    """A framework's run options, once it is certain that none of them would replace the goal's conversation."""
    if given := sorted(options.keys() & set(ours)):
        raise InvalidValueError(f"leave out {', '.join(given)}: each goal keeps a conversation of its own")
    return options
