"""Having weights ready before they are asked for: plans, the pool, profiles and trace replay."""

from preheat._preload.pool import Pool
from preheat._preload.runner import Outcome, Report, run_plan

__all__ = ["Outcome", "Pool", "Report", "run_plan"]
