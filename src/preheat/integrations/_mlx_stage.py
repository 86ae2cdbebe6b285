"""Some of an mlx-lm model's layers, run by the model's own code.

MLX computes only what a result depends on. So the model is built whole, with stand-ins for the
tensors that were not fetched, and a stage's result is checked to depend on none of them.
"""

import io
import math
import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from preheat._errors import FrameworkError, UsageError
from preheat._frameworks.mlx import Mlx
from preheat._manifest import TensorInfo


class StandIns:
    """Makes stand-ins, which take no memory, and tells what was made from them."""

    def __init__(self) -> None:
        self._seed = mx.array(math.nan)

    def like(self, info: TensorInfo) -> mx.array:
        return mx.broadcast_to(self._seed.astype(Mlx.dtypes.get(info.dtype, mx.uint8)), info.shape)

    def tokens(self, shape: tuple[int, ...]) -> mx.array:
        return mx.broadcast_to((self._seed < 0).astype(mx.int32), shape)

    def affects(self, array: mx.array) -> bool:
        graph = io.StringIO()
        mx.export_to_dot(graph, array, absent=self._seed)
        return '"absent" ->' in graph.getvalue()


class _StageEnded(BaseException):
    """Carries the hidden states out of the model's loop, at the next stage's first layer."""


class ModelStage:
    """Layers `start_layer` up to `end_layer` of a model, and its input or output side."""

    def __init__(self, model: Any, layers: range, stand_ins: StandIns) -> None:
        every = list(model.layers)
        if layers.start >= len(every):
            raise UsageError(
                f"The stage starts at layer {layers.start}, and mlx-lm runs only {len(every)} "
                "layers of this model. Give the stages as ranges of those."
            )
        self.start_layer, self.end_layer = layers.start, min(layers.stop, len(every))
        self.is_first, self.is_last = self.start_layer == 0, self.end_layer == len(every)
        self.layers = every[self.start_layer : self.end_layer]
        self._model, self._stand_ins, self._call = model, stand_ins, threading.local()
        self._unused = self._whole_cache()
        for layer in every[: self.start_layer]:
            _intercept(layer, lambda run, hidden, *_, **__: hidden)
        if not self.is_first:
            _intercept(self.layers[0], self._enter)
        if not self.is_last:
            _intercept(every[self.end_layer], _leave)
        self._check(len(every))
        parameters = dict(tree_flatten(model.parameters())).values()
        mx.eval([array for array in parameters if not stand_ins.affects(array)])

    def make_cache(self) -> list[Any]:
        """An empty key-value cache for this stage's layers."""
        return self._whole_cache()[self.start_layer : self.end_layer]

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Tokens or hidden states in; hidden states or logits out."""
        is_tokens = mx.issubdtype(inputs.dtype, mx.integer)
        if is_tokens != self.is_first or inputs.ndim < (2 if is_tokens else 3):
            wanted = "tokens" if self.is_first else "the hidden states of the stage before it"
            raise UsageError(f"This stage takes {wanted}, with the batch as the first axis.")
        if cache is not None and len(cache) != len(self.layers):
            raise UsageError("This cache is not this stage's. Make one with its `make_cache()`.")
        return self._run(inputs, cache, lambda own: inputs)

    def _run(
        self, inputs: mx.array, cache: list[Any] | None, replace: Callable[[mx.array], mx.array]
    ) -> mx.array:
        """`replace` gives the first layer's input, for the one that the model worked out."""
        self._call.replace = replace
        tokens = inputs if self.is_first else self._stand_ins.tokens(inputs.shape[:2])
        try:
            logits: mx.array = self._model(tokens, cache=cache and self._padded(cache))
        except _StageEnded as reached:
            hidden: mx.array = reached.args[0]
            return hidden
        finally:
            del self._call.replace
        return logits

    def _enter(self, run: Callable[..., Any], hidden: mx.array, *rest: Any, **options: Any) -> Any:
        return run(self._call.replace(hidden), *rest, **options)

    def _whole_cache(self) -> list[Any]:
        from mlx_lm.models.cache import make_prompt_cache

        return make_prompt_cache(self._model)

    def _padded(self, cache: list[Any]) -> list[Any]:
        """Models make their masks from some fixed layer's cache, so that has to be one in use."""
        in_use = {_kind(entry): entry for entry in cache}
        whole = [in_use.get(_kind(entry), entry) for entry in self._unused]
        whole[self.start_layer : self.end_layer] = cache
        return whole

    def _check(self, count: int) -> None:
        """Traces one call, and computes nothing."""
        refusal = FrameworkError(
            f"mlx-lm's {type(self._model).__module__.rpartition('.')[2]} model cannot be cut at "
            f"layers {self.start_layer}:{self.end_layer}: they need more from the other stages "
            "than the hidden states. Load it whole."
        )
        if len(self._unused) != count:
            raise refusal
        tokens = mx.zeros((1, 2), mx.int32)
        try:
            result = self._run(tokens, self.make_cache(), lambda it: mx.zeros(it.shape, it.dtype))
        except Exception as error:
            raise refusal from error
        if not isinstance(result, mx.array) or self._stand_ins.affects(result):
            raise refusal


def _kind(cache: object) -> tuple[type, object]:
    return type(cache), getattr(cache, "max_size", None)


def _leave(run: object, hidden: mx.array, *_: object, **__: object) -> None:
    raise _StageEnded(hidden)


def _intercept(layer: Any, call: Callable[..., Any]) -> None:
    """Have `call(run, *arguments)` stand for the layer, which keeps its place and attributes."""
    base = type(layer)

    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        return call(base.__call__.__get__(self), *arguments, **options)

    layer.__class__ = type(base.__name__, (base,), {"__call__": __call__})
