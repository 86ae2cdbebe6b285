"""Having weights ready before they are asked for: plans, the pool, profiles and trace replay."""
