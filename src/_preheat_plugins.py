"""The entry points that vLLM and SGLang call in each of their processes, for every user.

So this is outside the package, and imports nothing of it until `--load-format preheat` is given.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

_FORMAT = "preheat"


def _lazy(module: str, name: str) -> Callable[[Any], Any]:
    return lambda it: getattr(importlib.import_module(f"preheat.integrations.{module}"), name)(it)


def _is_asked_for(options: Any) -> bool:
    return str(getattr(options, "load_format", "")).lower() == _FORMAT


def _before(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    """Have `action` see an object before its method does, if its `load_format` is Preheat's."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        if _is_asked_for(self):
            action(self)
        return method(self, *arguments, **options)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    """A version that lacks a part that is needed goes on as it would, without this format."""
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        yield


@_if_supported()
def vllm() -> None:
    engine_args: Any = importlib.import_module("vllm.engine.arg_utils").EngineArgs
    worker: Any = importlib.import_module("vllm.v1.worker.worker_base").WorkerBase
    # `LLM()` loads plug-ins from within `__post_init__`, so that alone would come too late.
    _before(engine_args, "__post_init__", _lazy("_vllm_arguments", "redirect"))
    _before(engine_args, "create_engine_config", _lazy("_vllm_arguments", "before_engine"))
    start = worker.__init__

    @functools.wraps(start)
    def start_worker(self: Any, *arguments: Any, **options: Any) -> None:
        start(self, *arguments, **options)
        if _is_asked_for(self.load_config):  # the loaders take long to import
            _lazy("_vllm_loader", "add_reload_calls")(self)

    worker.__init__ = start_worker


@_if_supported()
def sglang() -> None:
    hooks: Any = importlib.import_module("sglang.srt.arg_groups.resolution_hooks")
    config: Any = importlib.import_module("sglang.srt.configs.load_config").LoadConfig

    def resolve_paths(server_args: Any, previous: Callable[[Any], None]) -> None:
        if _is_asked_for(server_args):
            _lazy("_sglang", "redirect")(server_args)
        previous(server_args)

    hooks.register_resolution_hook("handle_model_source_paths")(resolve_paths)
    _before(config, "_verify_load_format", _lazy("_sglang", "take_over"))
    importlib.import_module("sglang.srt.arg_groups.choices").add_load_format_choices([_FORMAT])
