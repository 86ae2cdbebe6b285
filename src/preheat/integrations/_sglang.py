"""SGLang's `--load-format preheat`."""

import copy
import functools
import importlib
import json
import os
import re
from typing import Any

from preheat._cache import Cache
from preheat._origins import parse_source
from preheat.integrations._engines import FOLDERS, EngineModel, NameFilter, models_in, stage_filter

_EXPERT = re.compile(r".*\.experts\.(\d+)\..*\.weight")  # some kernels need every expert's scales

_models: dict[str, EngineModel] = {}
"""By folder. Only the first load is told of them, and an update may name one again."""


def redirect(server_args: Any) -> None:
    """Point SGLang at folders of small files, and tell its loader what they were made of."""
    overrides: Any = importlib.import_module("sglang.srt.arg_groups.overrides")
    args, cache = overrides.resolving_view(server_args), Cache()
    options = args.model_loader_extra_config or {}
    options = json.loads(options) if isinstance(options, str) else dict(options)
    folders = options[FOLDERS] = dict(options.get(FOLDERS, {}))
    if args.model_path in folders:
        return

    def folder_of(typed: str, revision: str | None) -> str:
        version = EngineModel.pin(typed, revision, cache)
        is_whole = not version.files(cache) or _reads_shards(version, cache)
        folder = version.folder(cache, weights=is_whole)
        folders[folder] = list(version)
        return folder

    typed = args.model_path
    changes = {"model_path": folder_of(typed, args.revision), "revision": None}
    # In SGLang's names, a colon marks an adapter.
    name = typed if ":" not in typed else parse_source(typed).base.partition("://")[2]
    changes["served_model_name"] = args.served_model_name or name.replace(":", "_") or "model"
    if args.tokenizer_path == typed:
        changes["tokenizer_path"] = changes["model_path"]
    elif "://" in (args.tokenizer_path or ""):
        changes["tokenizer_path"] = EngineModel.pin(args.tokenizer_path, None, cache).folder(cache)
    if draft := args.speculative_draft_model_path:
        revision = args.revision if draft == typed else args.speculative_draft_model_revision
        changes["speculative_draft_model_path"] = folder_of(draft, revision)
        changes["speculative_draft_model_revision"] = None
    changes["model_loader_extra_config"] = json.dumps(options)
    overrides.declare_resolution(server_args, "preheat", **changes)


def _reads_shards(version: EngineModel, cache: Cache) -> bool:
    """For these, SGLang looks into the weights files to choose a quantisation."""
    config = version.config(cache)
    kind = str(config.get("model_type"))
    return kind.startswith("deepseek_v4") or (
        kind == "deepseek_v3" and "quantization_config" not in config
    )


def take_over(load_config: Any) -> None:
    """Make this the default loader's config, but with weights that come from Preheat."""
    options = dict(load_config.model_loader_extra_config or {})
    _models.update(models_in(options.pop(FOLDERS, {})))
    load_config.is_preheat_update = FOLDERS not in (load_config.model_loader_extra_config or {})
    load_config.load_format, load_config.model_loader_extra_config = "auto", options
    _extend_loader()


@functools.cache
def _extend_loader() -> None:
    """Not a subclass, since SGLang chooses among its own by the model's quantisation."""
    loader: Any = importlib.import_module("sglang.srt.model_loader.loader").DefaultModelLoader
    new_source, get_weights = loader.Source.init_new, loader._get_weights_iterator

    def source_with_model(model_config: Any, model: Any) -> Any:
        source = new_source(model_config, model)
        source.preheat_filter = lambda: _rank_filter(model, model_config.hf_config)
        return source

    def weights(self: Any, source: Any, **options: Any) -> Any:
        path, cache = source.model_or_path, Cache()
        if not hasattr(self.load_config, "is_preheat_update"):  # it is of another format
            return get_weights(self, source, **options)
        is_update = self.load_config.is_preheat_update
        if is_update and path in _models and _models[path].source.scheme == "local":
            del _models[path]  # a trainer saves over its folder, so the first version is gone
        if path not in _models and os.path.isdir(path):
            return get_weights(self, source, **options)
        version = _models.get(path) or EngineModel.pin(path, source.revision, cache)
        is_special = source.allow_patterns_overrides or self.load_config.draft_model_idx is not None
        if is_special or not version.files(cache):
            source = copy.copy(source)
            source.model_or_path, source.revision = version.folder(cache, weights=True), None
            return get_weights(self, source, **options)
        wants = source.preheat_filter() if hasattr(source, "preheat_filter") else bool
        if is_update:  # it must not fail with some of the weights replaced
            version.preload(cache, wants).wait()
        return ((source.prefix + name, tensor) for name, tensor in version.stream(cache, wants))

    loader.Source.init_new, loader._get_weights_iterator = staticmethod(source_with_model), weights


def _rank_filter(model: Any, config: Any) -> NameFilter:
    placeholder = importlib.import_module("sglang.srt.layers.utils").PPMissingLayer
    in_stage, foreign = stage_filter(model, placeholder, config), _foreign_experts(model)

    def wants(name: str) -> bool:
        expert = _EXPERT.fullmatch(name)
        return in_stage(name) and not (expert and int(expert[1]) in foreign)

    return wants


def _foreign_experts(model: Any) -> set[int]:
    """The experts that no layer of this rank takes, by the layers' own reckoning."""
    locations: Any = importlib.import_module("sglang.srt.eplb.expert_location")
    places, every, own = locations.get_global_expert_location_metadata(), set[int](), set[int]()
    for layer in model.modules():
        if not hasattr(layer, "_map_global_expert_id_to_local_expert_id"):
            continue
        weights = (it for name, it in layer.named_parameters() if name.endswith("weight"))
        if any(getattr(it, "_sglang_require_global_experts", False) for it in weights):
            return set()
        is_placed = places is not None and layer.uses_expert_location
        count = places.num_logical_experts if is_placed else layer._num_global_routed
        every.update(range(count))
        for expert in range(count):
            slots = (
                places.logical_to_all_physical(layer.layer_id, expert) if is_placed else [expert]
            )
            if any(layer._map_global_expert_id_to_local_expert_id(slot) >= 0 for slot in slots):
                own.add(expert)
    return every - own
