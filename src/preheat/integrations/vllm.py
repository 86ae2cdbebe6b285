"""New weights for a running vLLM. vLLM finds `--load-format preheat` by itself."""

import os
from typing import Any

from preheat._cache.cache import Location
from preheat._errors import UsageError
from preheat.integrations._engines import FOLDERS, EngineModel, RankState
from preheat.integrations._vllm_arguments import cache_for

__all__ = ["reload"]


def reload(llm: Any, source: Location) -> None:
    """Put the weights of `source` into a `vllm.LLM` that has `load_format="preheat"`.

    Each rank first fetches and checks its share, so a `preheat.Error` leaves the old weights whole.
    After any other error, the engine must be restarted.
    """
    config = llm.llm_engine.vllm_config
    if FOLDERS not in config.load_config.model_loader_extra_config:
        raise UsageError('Only a model that was made with load_format="preheat" can be reloaded.')
    if llm.llm_engine.has_unfinished_requests():
        raise UsageError(
            "Requests are under way, which would see two versions. Let them end first."
        )
    version = EngineModel.pin(os.fspath(source), None, cache_for(config.model_config))
    if RankState.of(llm.collective_rpc("preheat_fetch", args=(*version, True))) is RankState.READY:
        llm.collective_rpc("preheat_reload", args=tuple(version))
        llm.reset_prefix_cache(reset_connector=True)  # an offloaded prefix is the old weights' too
        llm.llm_engine.reset_encoder_cache()  # the workers have dropped what the scheduler lists
