from preheat._plans.planfile import read_plan

__all__ = ["read_plan"]
