"""Traces to replay."""

import random

from preheat._simulate.trace import Trace


def trace_of(models, sizes=None):
    """One request a second, or `(time, model)` pairs."""
    requests = [row if isinstance(row, tuple) else (i, row) for i, row in enumerate(models)]
    sizes = sizes or {model: 1 for _, model in requests}
    return Trace(requests, {model: (model,) for model in sizes}, sizes)


def skewed(count, models=40, seed=0):
    """A few favourites and a long tail, asked for in short bursts."""
    generator = random.Random(seed)
    weights = [1 / rank**1.2 for rank in range(1, models + 1)]
    requests, time = [], 0.0
    while len(requests) < count:
        (model,) = generator.choices(range(models), weights)
        for _ in range(generator.choice((1, 1, 2, 3))):
            time += generator.expovariate(1 / 20)
            requests.append((time, f"m{model}"))
    return requests[:count]
