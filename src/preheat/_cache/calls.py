"""The five calls, each on the cache that the environment describes at that moment."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from preheat._cache.cache import Cache

P = ParamSpec("P")
R = TypeVar("R")


def _on_default_cache(method: Callable[Concatenate[Cache, P], R]) -> Callable[P, R]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return method(Cache(), *args, **kwargs)

    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())[1:]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call.__qualname__, call.__module__ = call.__name__, "preheat"
    return call


load = _on_default_cache(Cache.load)
stream = _on_default_cache(Cache.stream)
pull = _on_default_cache(Cache.pull)
preload = _on_default_cache(Cache.preload)
open = _on_default_cache(Cache.open)
