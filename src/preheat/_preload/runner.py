from preheat._plans.runner import Outcome, Run

__all__ = ["Outcome", "Run"]
