"""Deciding on a goal: its state, the evidence, the checks and the judge."""
