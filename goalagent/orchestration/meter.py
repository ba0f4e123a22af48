"""Putting model calls through the ledger: a hold before each, and a settlement after, however it ends."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import check_usage
from goalagent.continuation import tables
from goalagent.continuation.records import Phase
from goalagent.continuation.stages import Stage
from goalagent.models.messages import Reply, Request, request_size
from goalagent.models.model import LanguageModel, ModelError, Profile
from goalagent.orchestration.accounts import Hold, Need, Spender
from goalagent.orchestration.ledger import Ledger
from goalagent.store.transaction import Tx

LEAST_OUTPUT_TOKENS = 1024
_BYTES_PER_TOKEN = 3


@dataclass(frozen=True, slots=True)
class Call:
    """A model call that has been settled. `error` names the exception that ended it, if one did."""

    model: str
    usage: Usage
    started_at: float
    max_tokens: int
    error: str | None = None
    reported: bool = True
    """If not, `usage` is the whole hold."""


class Spare(NamedTuple):
    """The room that a worker's call leaves for a verdict, in tokens and nanodollars."""

    tokens: int = 0
    cost: int = 0


class Books(Protocol):
    """A record that shares the meter's two commits."""

    def flush(self, tx: Tx) -> None: ...


def no_price(name: str) -> InvalidValueError:
    return InvalidValueError(
        f"a dollar limit needs a price, and none is known for {name}. Give one in dollars per million tokens "
        f"(--price {name}=INPUT,OUTPUT, or Agent(prices={{{name!r}: Price(input, output)}})), or limit tokens instead"
    )


class Meter:
    """Meters the model calls of one spender. It is a `models.asking.Meter`.

    Under a `stage`, no call starts once the lease is lost, and what `books` has pending is written with each hold and
    settlement. `needs_price` refuses a model whose dollars cannot be counted. Verdicts go first where room is short,
    and then the lowest `rank`.
    """

    def __init__(
        self,
        ledger: Ledger,
        spender: Spender,
        *,
        stage: Stage | None = None,
        books: Books | None = None,
        needs_price: bool = False,
        on_spend: Callable[[Call], None] | None = None,
        rank: float = 0,
    ) -> None:
        self._ledger, self._spender, self._stage, self._books = ledger, spender, stage, books
        self.needs_price, self._on_spend = needs_price, on_spend
        self._judging = stage is not None and stage.execution.phase is Phase.DECISION
        self._rank = -1 if self._judging else rank

    async def hold(
        self, name: str, profile: Profile, input_bound: int, max_tokens: int, *, spare: Spare | None = None
    ) -> Hold:
        """Hold for a call whose input, before the provider's framing, is at most `input_bound` tokens.

        With `spare`, the room to leave for a verdict, the call is a worker's, whose output cap may be lowered.
        """
        if profile.price is None and self.needs_price:
            raise no_price(name)
        input_bound += profile.framing_tokens
        input_rate, output_rate = profile.price.worst_rates(input_bound) if profile.price else (0, 0)
        least_output = min(max_tokens, LEAST_OUTPUT_TOKENS)
        need = Need(
            input_bound,
            max_tokens,
            max_tokens if spare is None else least_output,
            input_rate * 1000,
            output_rate * 1000,
            spare_tokens=spare.tokens if spare else 0,
            spare_cost=spare.cost if spare else 0,
            likely_tokens=input_bound // _BYTES_PER_TOKEN + least_output if self._judging else None,
        )
        return await self._ledger.take(self._spender, need, self._fence, rank=self._rank)

    def _fence(self, tx: Tx) -> None:
        if self._stage and not self._stage.holds(tx):
            raise self._stage.lost()
        if self._books:
            self._books.flush(tx)

    async def settle(
        self, name: str, hold: Hold, usage: Usage | None, *, turns: int = 0, error: BaseException | None = None
    ) -> None:
        """Charge `usage`, or the whole hold if it is unknown. Raises `LeaseLostError` afterwards, if that applies."""
        charged = hold.whole if usage is None else usage
        held = True

        def write_books(tx: Tx) -> None:
            nonlocal held
            if self._stage:
                held = self._stage.holds(tx)
                tx.after_commit(partial(self._stage.note_charged, charged))
            else:
                tables.lock(tx, self._spender.id)
            if held and self._books:
                self._books.flush(tx)
            if self._on_spend:
                call = Call(
                    name,
                    charged,
                    hold.taken_at,
                    hold.output_tokens,
                    type(error).__name__ if error else None,
                    usage is not None,
                )
                tx.after_commit(partial(self._on_spend, call))

        await self._ledger.close(hold, charged, turns, write_books)
        if self._stage and not held:
            raise self._stage.lost()

    async def __call__(
        self,
        model: LanguageModel,
        request: Request,
        *,
        input_bound: int | None = None,
        spare: Spare | None = None,
        record: Callable[[Reply], None] | None = None,
        turns: int = 0,
    ) -> Reply:
        """Make one call. `record` puts the reply in the books, so that it is stored with its settlement."""
        profile = model.profile
        size = request_size(request) if input_bound is None else input_bound
        hold = await self.hold(model.name, profile, size, request.max_tokens, spare=spare)
        if hold.output_tokens != request.max_tokens:
            request = replace(request, max_tokens=hold.output_tokens)
        usage = None
        try:
            reply = await model.generate(request)
            usage = priced(reply.usage, profile)
            if record:
                record(reply)
        except ModelError as error:
            usage = priced(error.usage, profile) if error.billed or error.usage else NO_USAGE
            await self.settle(model.name, hold, usage, error=error)
            raise
        except BaseException as error:
            await self.settle(model.name, hold, usage, error=error)
            raise
        await self.settle(model.name, hold, usage, turns=turns)
        return reply


def priced(usage: Usage | None, profile: Profile) -> Usage | None:
    """Usage with its cost. A report that cannot be true, such as a negative one, counts as unknown."""
    if usage is None:
        return None
    try:
        check_usage(usage)
    except (TypeError, ValueError):
        return None
    if usage.cost is not None or profile.price is None:
        return usage
    return replace(usage, cost=profile.price.cost(usage))
