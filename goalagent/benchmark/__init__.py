"""Measuring an evaluator on recorded cases, with no agent and no tools."""

from goalagent.benchmark.batches import export_requests, score_replies
from goalagent.benchmark.cases import Case, load_cases
from goalagent.benchmark.comparison import Comparison, compare
from goalagent.benchmark.importing import cases_from_logs, cases_from_runs
from goalagent.benchmark.results import Results, load_results
from goalagent.benchmark.runner import arun_benchmark, run_benchmark

__all__ = [
    "Case",
    "Comparison",
    "Results",
    "arun_benchmark",
    "cases_from_logs",
    "cases_from_runs",
    "compare",
    "export_requests",
    "load_cases",
    "load_results",
    "run_benchmark",
    "score_replies",
]
