"""Having weights on disk before they are asked for, by a plan."""

from preheat._plans.runner import Outcome, Report, run_plan

__all__ = ["Outcome", "Report", "run_plan"]
