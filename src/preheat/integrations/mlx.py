"""mlx-lm models, whole or a pipeline's stage of one, from any source.

Importing this imports neither MLX nor mlx-lm: `load` does so while the weights arrive.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

from preheat._cache import Cache, OpenedModel
from preheat._cache.cache import Location
from preheat._errors import FormatError
from preheat._manifest import TensorInfo
from preheat._selection import Selection, Stage
from preheat._transfer import CallContext, ProgressOption
from preheat._units import shown
from preheat.integrations import _loading
from preheat.integrations._loading import CONFIG_FILES, TOKENIZER_FILES, ConfigFolder

__all__ = ["load"]


def load(
    source: Location,
    *,
    stage: Stage = None,
    tokenizer_config: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    cache: Cache | None = None,
    verify: bool = False,
    progress: ProgressOption = None,
) -> tuple[Any, Any]:
    """The model and its tokenizer, as `mlx_lm.load` gives them.

    With `stage`, only that stage's tensors are fetched, and the model is that stage:
    `model(inputs, cache)` takes tokens if it is the first and gives logits if it is the last,
    and otherwise takes and gives hidden states.
    """
    selection = Selection.of(stage=stage)
    _loading.require("mlx_lm", "mlx")
    globs = _loading.with_code((*CONFIG_FILES, *TOKENIZER_FILES), trust_remote_code)

    def fetch(opened: OpenedModel, call: CallContext) -> tuple[dict[str, Any], _MlxBuilder]:
        def prepare() -> _MlxBuilder:
            builder = _MlxBuilder(
                ConfigFolder(opened, call, globs), model_config, trust_remote_code
            )
            builder.read_tokenizer(tokenizer_config)
            if stage is not None:
                checkpoint = opened.checkpoint(call)
                layers = checkpoint.architecture(call).layers_for(selection)
                builder.layers = range(layers[0], layers[-1] + 1)
                builder.infos = [info for _, info in checkpoint.pick(Selection(), call).located()]
            return builder

        return _loading.load_beside(
            opened, call, prepare, framework="mlx", selection=selection, verify=verify
        )

    tensors, builder = _loading.with_opened(source, cache, progress, fetch)
    return builder.build(tensors), builder.tokenizer


class _MlxBuilder:
    """Builds an mlx-lm model, having done all that it can before the weights are there."""

    def __init__(
        self, folder: ConfigFolder, changes: Mapping[str, Any] | None, trusted: bool
    ) -> None:
        self._folder, self._changes, self._trusted = folder, dict(changes or {}), bool(trusted)
        self.layers: range | None = None
        """A stage's layers. `infos` then has every tensor of the model."""
        self.infos: list[TensorInfo] = []
        folder.config()
        with folder.explained("the model", "mlx-lm"):
            self._utils: Any = importlib.import_module("mlx_lm.utils")
            self._config = self._utils.load_config(folder.path) | self._changes
            if self._config.get("model_file") is None:
                self._classes = _loading.internal(self._utils, "_get_classes")(self._config)
            else:
                self._classes = self._own_classes(self._config["model_file"])

    def _own_classes(self, name: str) -> tuple[Any, Any]:
        if not self._trusted:
            raise self._folder.needs_trust()
        spec = importlib.util.spec_from_file_location("custom_model", self._folder.path / name)
        if name not in self._folder.names or spec is None or spec.loader is None:
            raise FormatError(f"{self._folder.source} lacks {shown(name)}, which its config names.")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Model, module.ModelArgs

    def read_tokenizer(self, options: Mapping[str, Any] | None) -> None:
        self._folder.require_tokenizer()
        options = {"trust_remote_code": self._trusted, **(options or {})}
        with self._folder.explained("the tokenizer", "mlx-lm"):
            ends = self._config.get("eos_token_id")
            self.tokenizer = self._utils.load_tokenizer(self._folder.path, options, ends)
        self._folder.keep_for(self.tokenizer)

    def build(self, tensors: dict[str, Any]) -> Any:
        import mlx.core as mx

        from preheat.integrations._mlx_stage import ModelStage, StandIns

        with self._folder.explained("the model", "mlx-lm"):
            if self.layers is None:
                model = self._assemble(tensors)
                mx.eval(model.parameters())
                return model
            stand_ins = StandIns()
            whole = {
                i.name: stand_ins.like(i) for i in self.infos if i.name not in tensors
            } | tensors
            return ModelStage(self._assemble(whole), self.layers, stand_ins)

    def _assemble(self, tensors: dict[str, Any]) -> Any:
        """mlx-lm's own loader renames and quantises, but reads only folders.

        It finds no weights in this one, and gets the tensors from the model's `sanitize`.
        """
        model_class, arguments_class = self._classes
        loaded = []

        def make(arguments: Any) -> Any:
            model = model_class(arguments)
            sanitize, load_weights = getattr(model, "sanitize", dict), model.load_weights

            def load_all(weights: Any, *_: object, **__: object) -> Any:
                loaded.append(model)
                return load_weights(weights, strict=True)

            vars(model).update(sanitize=lambda _: sanitize(tensors), load_weights=load_all)
            return model

        model, _ = self._utils.load_model(
            self._folder.path,
            lazy=True,
            strict=False,
            model_config=self._changes | {"model_file": None},
            get_model_classes=lambda config: (make, arguments_class),
        )
        if not any(it is model for it in loaded):  # its weights would be random
            raise _loading.unsupported("mlx_lm", "it does not call the model's load_weights")
        del vars(model)["sanitize"], vars(model)["load_weights"]
        return model
