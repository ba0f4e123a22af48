"""Turning what a user names as the judge into an evaluator."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeAlias

from goalagent.base.errors import InvalidValueError, describe
from goalagent.base.text import scrub
from goalagent.benchmark.baselines import BASELINES
from goalagent.benchmark.cases import fingerprint
from goalagent.goal.judge import BaselineEvaluator, Judge, ModelEvaluator
from goalagent.goal.verdicts import EvaluatorLike, evaluate_with
from goalagent.models.hosted import NO_KEY, HostedModel
from goalagent.models.model import LanguageModel, Profile
from goalagent.models.specs import hosted_adapter, resolve_model, split_spec

JudgeLike: TypeAlias = str | LanguageModel | EvaluatorLike


@dataclass(frozen=True, slots=True)
class Candidate:
    """A judge under test. `refusal` says why its model cannot be called, in which case only cached replies serve."""

    name: str
    evaluator: Callable[[], EvaluatorLike]
    model: LanguageModel | None = None
    refusal: InvalidValueError | None = None


def resolve_judge(judge: JudgeLike, prompt: str | None, plain: bool) -> Candidate:
    """Makes no request. Raises `InvalidValueError`."""
    pure_judge(Profile(), prompt, plain)
    found: Any = judge
    name, refusal = "", None
    if isinstance(judge, str) and _is_model_spec(judge):
        try:
            found = resolve_model(judge)
        except InvalidValueError as error:
            if split_spec(judge)[0] == "local":
                raise
            found, refusal = without_key(judge), error
    elif isinstance(judge, str):
        name = judge.strip()
        found = BASELINES.get(name.lower()) or _load(name)
    if hasattr(found, "generate") and not hasattr(found, "evaluate"):
        model = resolve_model(found)
        # An evaluator remembers which conditions overflowed, so a shared one would let one case change another.
        fresh = partial(BaselineEvaluator if plain else ModelEvaluator, model, prompt=prompt)  # type: ignore[arg-type]
        return Candidate(judge_name(model.name, prompt, plain), fresh, model, refusal)
    evaluate_with(found)
    own_model = found.model if isinstance(found, ModelEvaluator) else None
    name = name or (own_model.name if own_model else getattr(found, "__name__", type(found).__name__))
    if prompt is not None:
        raise InvalidValueError(f"a prompt is for a model, and the judge {name} is an evaluator")
    return Candidate(scrub(name), lambda: found, own_model)


def pure_judge(profile: Profile, prompt: str | None, plain: bool) -> Judge:
    if plain and prompt is None:
        raise InvalidValueError("a plain judge needs a prompt, such as --prompt evals/baseline-prompt.txt")
    return Judge(profile, prompt=prompt, plain=plain)


def judge_name(model: str, prompt: str | None, plain: bool) -> str:
    """Runs of one model with different prompts get different names."""
    return model if prompt is None else f"{model} ({'plain ' if plain else ''}prompt {fingerprint(prompt)[:6]})"


def without_key(spec: str) -> HostedModel:
    """A hosted model that can describe its requests, but must not send them."""
    provider, name = split_spec(spec)
    if provider == "local":
        raise InvalidValueError(f"{spec} runs in this process, and has no batch format")
    return hosted_adapter(provider)(name, api_key=NO_KEY)


def _is_model_spec(spec: str) -> bool:
    try:
        split_spec(spec)
    except InvalidValueError:
        return False
    return True


def _load(spec: str) -> Any:
    module, _, attribute = spec.partition(":")
    unknown = InvalidValueError(
        f"unknown judge {spec!r:.100}: use a model (openai:NAME, anthropic:NAME, openai-chat:NAME, ollama:NAME, "
        f"local:NAME), a baseline ({', '.join(BASELINES)}), or MODULE:ATTRIBUTE for an evaluator of your own"
    )
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise unknown
    try:
        found = resolve_name(spec)
        return found() if inspect.isclass(found) else found
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise unknown from None
        raise InvalidValueError(f"cannot load the judge {spec}: {describe(error)}") from error
