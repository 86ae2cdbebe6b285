from preheat._plans.plan import Plan

__all__ = ["Plan"]
