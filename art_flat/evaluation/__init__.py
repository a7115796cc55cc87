"""Measuring robustness: attacks by name, the judge of what they find, sanity checks, and RobustBench."""

DEFAULT_ATTACKS = ("triage",)

TRIAGE_PASSES = 100
"""Forward or backward passes an example by which to plan a triage. Most models take under half as many."""
