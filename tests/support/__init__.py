"""Servers, faults and models that the tests and the benchmarks share."""
