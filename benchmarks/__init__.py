"""Preheat against its peers, on this machine: `python -m benchmarks [CASE...]`."""
