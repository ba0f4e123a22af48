"""The agent that worker processes load."""

import os

from tests.durability.errands import Log, make_agent

agent = make_agent(None, Log(os.environ["ERRAND_LOG"]), lease_seconds=float(os.environ.get("ERRAND_LEASE", 30)))
