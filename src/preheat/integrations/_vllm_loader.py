"""The part of the vLLM plug-in that runs in each worker."""

import copy
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.models.utils import PPMissingLayer

from preheat._errors import Error
from preheat.integrations._engines import (
    FOLDERS,
    EngineModel,
    NameFilter,
    RankWeights,
    models_in,
    stage_filter,
)
from preheat.integrations._vllm_arguments import FOLLOW, cache_for, show_headers
from preheat.integrations._vllm_reload import LostWeightGuard, keep_ties, why_not_reloadable


def add_reload_calls(worker: Any) -> None:
    """Every worker comes here, so the import of this module has also registered the loader."""
    worker.preheat_fetch, worker.preheat_reload = partial(_fetch, worker), partial(_reload, worker)


@register_model_loader("preheat")
class VllmLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, with each rank's tensors streamed from Preheat."""

    def __init__(self, load_config: Any) -> None:
        options = dict(load_config.model_loader_extra_config)
        self._models = models_in(options.pop(FOLDERS, {}))
        self._follows = options.pop(FOLLOW, False)
        own = copy.copy(load_config)
        own.load_format, own.model_loader_extra_config = "auto", options
        super().__init__(own)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if version := self._models.get(model_config.model):
            cache = cache_for(model_config)
            show_headers(model_config.model, version, cache)
            if not Path(model_config.model).is_dir():  # it was made on another machine
                version.folder(cache)
        return super().load_model(vllm_config, model_config, prefix)

    def download_model(self, model_config: Any) -> None:
        cache = cache_for(model_config)
        self._version(model_config.model, model_config.revision, cache).folder(cache, weights=True)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        self._config, self._model = model_config, model
        self.counter_before_loading_weights = perf_counter()
        if not hasattr(model, "preheat_keeps_ties"):  # the first load
            model.preheat_keeps_ties = True
            keep_ties(model)
            # vLLM would tie a stored head that equals the embedding, as the next version's may not.
            model_config.word_embeddings_untied_by_checkpoint = False
        yield from super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        cache = cache_for(self._config)
        version = self._version(source.model_or_path, source.revision, cache)
        is_special = source.subfolder or source.allow_patterns_overrides
        if is_special or self._config.quantization == "torchao" or not version.files(cache):
            folder = version.folder(cache, weights=True)
            whole = dataclasses.replace(source, model_or_path=folder, revision=None)
            yield from super()._get_weights_iterator(whole)
            return
        # After the first load, modules may be wrapped, and the experts' places are not at hand.
        earlier: RankWeights | None = getattr(self._model, "preheat_weights", None)
        wants = earlier.wants if earlier else self._filter()
        if source.model_or_path == self._config.model and not source.prefix:
            self._model.preheat_weights = RankWeights(version, cache, wants, follows=self._follows)
        is_unused = source.is_unused_weight or (lambda name: False)
        for name, tensor in version.stream(
            cache, lambda name: wants(source.prefix + name) and not is_unused(name)
        ):
            yield source.prefix + name, tensor

    def _version(self, path: str, revision: str | None, cache: Any) -> EngineModel:
        return self._models.get(path) or EngineModel.pin(path, revision, cache)

    def _filter(self) -> NameFilter:
        in_stage = stage_filter(self._model, PPMissingLayer, self._config.hf_config)
        mapper, experts = getattr(self._model, "hf_to_vllm_mapper", None), self.local_expert_ids

        def wants(name: str) -> bool:
            own = (mapper.map_name(name) if mapper else None) or name
            return in_stage(own) and not should_skip_weight(name, experts)

        return wants


def _fetch(worker: Any, text: str, revision: str, wait: bool) -> str:
    """A `RankState`, or what went wrong: vLLM's executor does not survive a worker that raises."""
    model = worker.get_model()
    weights: RankWeights | None = getattr(model, "preheat_weights", None)
    if weights is None:
        return "Only a model in safetensors can be reloaded."
    version = EngineModel(text, revision)
    if version != weights.version and (why := why_not_reloadable(model, worker.model_config)):
        return why
    try:
        return weights.prepare(version, wait=wait).value
    except Error as error:
        return str(error)


def _reload(worker: Any, text: str, revision: str) -> None:
    config = worker.vllm_config
    folders = config.load_config.model_loader_extra_config.setdefault(FOLDERS, {})
    folders[config.model_config.model] = [text, revision]
    with LostWeightGuard():  # type: ignore[no-untyped-call]
        worker.reload_weights()
