"""Short ways to write evidence and verdicts."""

import json

from goalagent.goal.judge import Judge
from goalagent.goal.verdicts import Evaluation
from goalagent.models.messages import AssistantMessage, Reply


def call(tool, result, *, is_error=False, extra=(), **arguments):
    return {"tool": tool, "arguments": arguments, "result": result, "is_error": is_error, **dict(extra)}


def ran(*observations, answer="Done.", **rest):
    return {"observations": list(observations), "answer": answer, **rest}


def met(quote, about="world", requirement="it is done"):
    return {"requirement": requirement, "about": about, "quote": quote, "met": True}


def verdict(*criteria, outcome="complete", reason="It is proven."):
    return {"criteria": list(criteria), "reason": reason, "outcome": outcome}


def decide(evidence, *criteria, condition="it is done", **fields):
    reply = Reply(AssistantMessage(json.dumps(verdict(*criteria, **fields))))
    return Judge().verdict(Evaluation(condition, evidence), reply)


def completes(evidence, *criteria, **fields):
    return decide(evidence, *criteria, **fields).outcome == "complete"


def shown(evidence, condition="it is done", **options):
    return Judge(**options).request(Evaluation(condition, evidence)).messages[0].text
