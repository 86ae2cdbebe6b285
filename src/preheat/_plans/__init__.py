"""Having weights on disk before they are asked for, by a plan."""

from preheat._plans.runner import ModelOutcome, PlanReport, run_plan

__all__ = ["ModelOutcome", "PlanReport", "run_plan"]
