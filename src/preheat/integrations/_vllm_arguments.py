"""The part of the vLLM plug-in that runs before vLLM reads the model's config."""

import importlib
from pathlib import Path
from typing import Any

from preheat._cache import Cache
from preheat._errors import UsageError
from preheat._formats.names import name_of
from preheat.integrations._engines import FOLDERS, EngineModel
from preheat.integrations._loading import internal
from preheat.integrations._vllm_follow import ServerFollower

FOLLOW = "follow"

_shown_folders: dict[Path, tuple[EngineModel, Cache]] = {}
"""The folders whose headers vLLM gets from `show_headers`."""


def cache_for(options: Any) -> Cache:
    """`options` is vLLM's `EngineArgs` or its `ModelConfig`."""
    return Cache(hf_token=options.hf_token if isinstance(options.hf_token, str) else None)


def redirect(args: Any) -> None:
    """Point `EngineArgs` at folders of small files, and tell the loader what they were made of."""
    options = dict(args.model_loader_extra_config)
    folders = options[FOLDERS] = dict(options.get(FOLDERS, {}))
    if args.model in folders:
        return
    cache, typed, revision = cache_for(args), args.model, args.revision
    if not isinstance(follows := options.get(FOLLOW, False), bool):
        raise UsageError(f"Give --model-loader-extra-config '{{\"{FOLLOW}\": true}}', or false.")
    args.preheat_follower = ServerFollower(typed, revision, cache) if follows else None

    def folder_of(typed: str, revision: str | None) -> tuple[str, list[str]]:
        version = EngineModel.pin(typed, revision, cache)
        files = version.files(cache)
        folder = version.folder(cache, weights=not files)
        folders[folder] = list(version)
        if files:
            show_headers(folder, version, cache)
        return folder, files

    args.model, files = folder_of(typed, revision)
    args.served_model_name, args.revision = args.served_model_name or typed, None
    if args.tokenizer in (None, typed) and args.tokenizer_revision in (None, revision):
        args.tokenizer = args.tokenizer_revision = None
    elif args.tokenizer is None or "://" in args.tokenizer:
        version = EngineModel.pin(args.tokenizer or typed, args.tokenizer_revision, cache)
        args.tokenizer, args.tokenizer_revision = version.folder(cache), None
    draft = args.speculative_config if isinstance(args.speculative_config, dict) else {}
    if "/" in (draft.get("model") or ""):
        folder = folder_of(draft["model"], draft.get("revision"))[0]
        args.speculative_config = draft | {"model": folder, "revision": None}
    if files and args.config_format == "auto":  # vLLM would go by the weights files in the folder
        is_mistral = name_of(files[0]).startswith("consolidated")
        args.config_format = "mistral" if is_mistral else "hf"
        if is_mistral and args.tokenizer_mode == "auto" and not args.tokenizer:
            args.tokenizer_mode = "mistral"
    # vLLM may fall back from any other placement, without telling its filter.
    args.enable_ep_weight_filter |= args.expert_placement_strategy == "linear"
    args.model_loader_extra_config = options


def before_engine(args: Any) -> None:
    """Start to follow, and to fetch what the ranks on this machine are sure to need."""
    redirect(args)
    if follower := vars(args).pop("preheat_follower", None):
        follower.start_with_server()
    is_shared_out = args.pipeline_parallel_size > 1 or args.enable_expert_parallel
    is_remote = "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
    if not is_shared_out and not is_remote and (shown := _shown_folders.get(Path(args.model))):
        version, cache = shown
        version.preload(cache)  # vLLM takes many seconds to get to its loader


def show_headers(folder: str, version: EngineModel, cache: Cache) -> None:
    """vLLM reads a folder's headers to learn what is tied and what is quantised.

    It is given them from here, since stubs of the files would look like a model to others too.
    """
    if not _shown_folders:
        module: Any = importlib.import_module("vllm.transformers_utils.config")
        read = internal(module, "_read_safetensors_metadata_in_dir")

        def read_headers(path: Path) -> Any:
            if path not in _shown_folders:
                return read(path)
            version, cache = _shown_folders[path]
            infos = version.tensors(cache).values()
            return {info.name: {"dtype": info.dtype, "shape": list(info.shape)} for info in infos}

        module._read_safetensors_metadata_in_dir = read_headers
    _shown_folders[Path(folder)] = version, cache
