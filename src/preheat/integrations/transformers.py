"""transformers models, from any source.

Importing this imports neither torch nor transformers: that takes seconds, which `from_pretrained`
spends while the weights arrive.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from preheat._cache import Cache, OpenedModel
from preheat._cache.cache import Location
from preheat._errors import UsageError
from preheat._frameworks import check_installed
from preheat._selection import Selection
from preheat._transfer import CallContext, ProgressOption
from preheat.integrations import _loading
from preheat.integrations._loading import (
    CONFIG,
    CONFIG_FILES,
    TOKENIZER_FILES,
    ConfigFolder,
    with_code,
)
from preheat.integrations._pretrained import PretrainedBuilder, read_config
from preheat.integrations._stock_name import StockName

__all__ = ["from_pretrained", "load_config", "load_tokenizer"]

# transformers' options that say where the files are. Ignoring one would load other weights.
_INSTEAD = {
    "revision": "Put it in the source: hf://org/name@revision.",
    "subfolder": "Put it in the source: hf://org/name/folder.",
    "variant": "Put it in the source: hf://org/name:fp16.",
    "token": "Set HF_TOKEN, or pass cache=preheat.Cache(hf_token=...).",
    "cache_dir": "Pass cache=preheat.Cache(path).",
    "local_files_only": "Pass cache=preheat.Cache(offline=True).",
    "force_download": "Remove the model with `preheat rm`, or pass verify=True.",
    "proxies": "Set HTTPS_PROXY.",
    "gguf_file": "Give transformers the folder that `preheat.pull` returns.",
    "state_dict": "The weights come from the source.",
}


def from_pretrained(
    source: Location,
    *,
    model_class: type | str | None = None,
    device: object = "cpu",
    trust_remote_code: bool = False,
    cache: Cache | None = None,
    verify: bool = False,
    progress: ProgressOption = None,
    **options: Any,
) -> Any:
    """The model, ready to run. Its `preheat_source` is the pinned source, and its `name_or_path`
    what transformers itself would load it from.

    `model_class` is a model class, an `Auto` class or the name of either; by default, the one that
    the config names. Other options, such as `dtype`, go to transformers. A weight that the source
    lacks is an error.
    """
    _check(options)
    check_installed("torch")
    if device is not None and str(device) != "cpu" and options.get("device_map") is not None:
        raise UsageError("Give device or device_map, not both.")
    globs = with_code(CONFIG_FILES, trust_remote_code)

    def load(opened: OpenedModel, call: CallContext) -> tuple[dict[str, Any], PretrainedBuilder]:
        def prepare() -> PretrainedBuilder:
            name = StockName(opened, call, trust_remote_code)  # first: it waits for the disk
            folder = ConfigFolder(opened, call, globs)
            builder = PretrainedBuilder(
                folder, name, model_class, device, trust_remote_code, options
            )
            builder.check_files(opened, opened.checkpoint(call).shards.paths)
            return builder

        tensors, builder = _loading.load_beside(
            opened, call, prepare, framework="torch", selection=Selection(), verify=verify
        )
        # In the order that transformers reads them: the first one's dtype may become the model's.
        weight_map = opened.checkpoint(call).weight_map(call)
        names = sorted(tensors, key=lambda name: (weight_map.get(name, ""), name))
        return {name: tensors[name] for name in names}, builder

    tensors, builder = _loading.with_opened(source, cache, progress, load)
    return builder.build(tensors)


def load_tokenizer(
    source: Location, *, trust_remote_code: bool = False, cache: Cache | None = None, **options: Any
) -> Any:
    """The model's tokenizer. No weights are fetched. Options go to `AutoTokenizer`."""
    _check(options)
    folder = _folder(source, cache, with_code(TOKENIZER_FILES, trust_remote_code))
    folder.require_tokenizer()
    with folder.explained("the tokenizer", "transformers"):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(
            str(folder.path), trust_remote_code=bool(trust_remote_code), **options
        )
    tokenizer.name_or_path = folder.source
    folder.keep_for(tokenizer)
    return tokenizer


def load_config(
    source: Location, *, trust_remote_code: bool = False, cache: Cache | None = None, **options: Any
) -> Any:
    """The model's config. No weights are fetched. Options go to `AutoConfig`."""
    _check(options)
    folder = _folder(source, cache, with_code([CONFIG], trust_remote_code))
    return read_config(folder, trust_remote_code, options)[0]


def _check(options: Mapping[str, Any]) -> None:
    for name, instead in _INSTEAD.items():
        if options.get(name):
            raise UsageError(f"Preheat does not take transformers' option {name}. {instead}")
    _loading.require("transformers", "transformers")


def _folder(source: Location, cache: Cache | None, globs: Iterable[str]) -> ConfigFolder:
    def fetch(opened: OpenedModel, call: CallContext) -> ConfigFolder:
        try:
            return ConfigFolder(opened, call, globs)
        finally:
            opened.settle({})

    return _loading.with_opened(source, cache, False, fetch)
