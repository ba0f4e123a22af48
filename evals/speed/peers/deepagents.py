"""deepagents with its default middleware, on the same checkpointer as LangGraph."""

from functools import partial

from deepagents import create_deep_agent

from evals.speed.peers import langgraph

turns = partial(langgraph.turns, create=create_deep_agent)
