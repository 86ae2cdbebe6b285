"""From a transformers model's small files and its tensors to the model."""

from collections.abc import Collection, Mapping
from typing import Any

from preheat._cache.opened import OpenedModel
from preheat._errors import FormatError, UsageError, warn
from preheat._formats.names import join
from preheat._frameworks import get_framework
from preheat._selection.stacks import listed
from preheat._units import shown
from preheat.integrations._classes import concrete, given_class, named_class, read_config
from preheat.integrations._loading import CONFIG, Folder

# The config would swallow these, where the model has to see them.
_FOR_THE_MODEL = ("dtype", "torch_dtype", "quantization_config", "generation_config")


class Blueprint:
    """All that can be done before the weights are there, the slow imports above all."""

    def __init__(
        self,
        folder: Folder,
        model_class: type | str | None,
        device: object,
        trusted: bool,
        options: Mapping[str, Any],
    ) -> None:
        self._folder = folder
        self._torch: Any = get_framework("torch", device)
        rest = dict(options)
        self._wants_report = rest.pop("output_loading_info", False)
        own = {name: rest.pop(name) for name in _FOR_THE_MODEL if name in rest}
        config = rest.pop("config", None)
        with folder.explained("the model", "transformers"):
            kind = None if model_class is None else given_class(model_class)
            if config is None:
                config_class = getattr(kind, "config_class", None)
                config, rest = read_config(folder, trusted, rest, config_class)
            elif not hasattr(config, "model_type"):
                raise UsageError(f"Cannot use config {shown(config)}. Give a config object.")
            kind = kind or named_class(folder, config, trusted)
            self._class, self._config = concrete(kind, folder, config, trusted)
            self._options = rest | own
            if self._class.can_generate() and not own.get("generation_config"):
                self._options["generation_config"] = self._generation_config()

    def check_files(self, opened: OpenedModel, shards: Collection[str]) -> None:
        """transformers would read some folders otherwise than Preheat does."""
        choice = opened.choice
        named = getattr(self._config, "transformers_weights", None)
        if named and join(choice.folder, named) not in (choice.index, *choice.weights):
            raise UsageError(
                f"The config of {self._folder.source} names the weights file {shown(named)}. "
                "Give that file as the source."
            )
        if extra := getattr(type(self._config), "extra_files", ()):
            raise UsageError(
                f"transformers builds {self._folder.source} from further files ({listed(extra, 4)}"
                "). Give it the folder that `preheat.pull` returns."
            )
        if join(choice.folder, "adapter_config.json") in choice.extras:
            warn(f"The adapter in {self._folder.source} is not applied: only its base is loaded.")
        single = join(choice.folder, "model.safetensors")
        is_passed_over = single in opened.content.files and single not in shards
        if is_passed_over and choice.index == f"{single}.index.json" != opened.source.path:
            warn(
                f"Loading the shards that {choice.index} names, where transformers would load "
                f"{single}. One may be from an earlier upload: give the right one as the source."
            )

    def build(self, tensors: dict[str, Any]) -> Any:
        source = self._folder.source
        # Shapes that differ are reported below, by name.
        options = self._options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with self._folder.explained("the model", "transformers"):
            model, report = self._class.from_pretrained(
                None, config=self._config, state_dict=tensors, **options
            )
        for problem, names in (
            ("lacks weights that {} needs", report["missing_keys"]),
            (
                "has weights of other shapes than {} needs",
                [m[0] for m in report["mismatched_keys"]],
            ),
        ):
            if names:
                raise FormatError(
                    f"{source} {problem.format(self._class.__name__)}: {listed(sorted(names), 4)}. "
                    "Check model_class and the config. To start them at random, give transformers "
                    "the folder that `preheat.pull` returns."
                )
        model.name_or_path = model.config.name_or_path = source
        if self._torch.device.type != "cpu":
            from preheat._frameworks.torch_links import moving_to

            with moving_to(self._torch.device):
                model.to(self._torch.device)
        return (model, report) if self._wants_report else model

    def _generation_config(self) -> Any:
        from transformers import GenerationConfig

        path = str(self._folder.path)
        if "generation_config.json" in self._folder.names:
            return GenerationConfig.from_pretrained(path)
        if CONFIG not in self._folder.names:
            return GenerationConfig.from_model_config(self._config)
        return GenerationConfig.from_pretrained(path, CONFIG, _from_model_config=True)
