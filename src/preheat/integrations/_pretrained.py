"""From a config to a transformers class, and from that and its tensors to a model."""

from collections.abc import Mapping
from typing import Any

from preheat._errors import FormatError, UsageError, warn
from preheat._formats import Choice
from preheat._formats.names import join
from preheat._frameworks import get_framework
from preheat._selection.stacks import listed
from preheat._units import shown
from preheat.integrations._loading import CONFIG, Folder

# The config would swallow these, where the model has to see them.
_FOR_THE_MODEL = ("dtype", "torch_dtype", "quantization_config", "generation_config")


def read_config(
    folder: Folder, trusted: bool, options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config, and the options that are not its own."""
    raw = folder.config()
    with folder.explained("the config", "transformers"):
        import transformers

        is_known = raw.get("model_type") in transformers.CONFIG_MAPPING
        if not is_known and not trusted and "auto_map" in raw:
            raise folder.needs_trust()
        # Never None, or transformers would ask on the terminal.
        config, rest = transformers.AutoConfig.from_pretrained(
            str(folder.path), trust_remote_code=bool(trusted), return_unused_kwargs=True, **options
        )
    config.name_or_path = folder.source
    rest.pop("name_or_path", None)
    return config, rest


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
        self._folder, self._trusted = folder, bool(trusted)
        self._torch: Any = get_framework("torch", device)
        rest = dict(options)
        self._wants_report = rest.pop("output_loading_info", False)
        own = {name: rest.pop(name) for name in _FOR_THE_MODEL if name in rest}
        self._config = rest.pop("config", None)
        if self._config is None:
            self._config, rest = read_config(folder, trusted, rest)
        elif not hasattr(self._config, "model_type"):
            raise UsageError(f"Cannot use config {shown(self._config)}. Give a config object.")
        self._options = rest | own
        with folder.explained("the model", "transformers"):
            self._class = self._resolve(model_class or self._named_class())
            if self._class.can_generate() and not own.get("generation_config"):
                self._options["generation_config"] = self._generation_config()

    def check_files(self, choice: Choice) -> None:
        """transformers would read some folders otherwise than Preheat does."""
        named = getattr(self._config, "transformers_weights", None)
        if named and join(choice.folder, named) not in (choice.index, *choice.weights):
            raise UsageError(
                f"The config of {self._folder.source} names the weights file {shown(named)}. "
                "Give that file as the source."
            )
        if join(choice.folder, "adapter_config.json") in choice.extras:
            warn(f"The adapter in {self._folder.source} is not applied: only its base is loaded.")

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

    def _named_class(self) -> str:
        import transformers

        names = self._config.architectures or []
        for auto, reference in self._own_code().items():
            if auto.startswith("AutoModel") and str(reference).rpartition(".")[2] in names:
                if self._trusted:
                    return auto
                if not any(hasattr(transformers, name) for name in names):
                    raise self._folder.needs_trust()
        for name in names:
            if hasattr(transformers, name):
                return str(name)
            if name.endswith("ForCausalLM"):  # renamed since, as LLaMAForCausalLM was
                return "AutoModelForCausalLM"
        raise UsageError(
            f"The {CONFIG} of {self._folder.source} names no class that transformers has. "
            "Pass one, such as model_class='AutoModelForCausalLM'."
        )

    def _own_code(self) -> dict[str, Any]:
        return dict(getattr(self._config, "auto_map", None) or {})

    def _resolve(self, given: type | str) -> Any:
        import transformers

        found: Any = getattr(transformers, given, None) if isinstance(given, str) else given
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        if not hasattr(found, "_model_mapping"):
            raise UsageError(
                f"{shown(given)} is not a model class of transformers. Give one such as "
                "model_class='AutoModelForCausalLM' or 'LlamaForCausalLM'."
            )
        return self._behind_auto(found)

    def _behind_auto(self, auto: Any) -> Any:
        """An Auto class takes no tensors, so this picks the class as it would."""
        from transformers.dynamic_module_utils import get_class_from_dynamic_module
        from transformers.models.auto import auto_factory

        factory: Any = auto_factory
        config, reference = self._config, self._own_code().get(auto.__name__)
        if reference and self._trusted:
            found = get_class_from_dynamic_module(reference, str(self._folder.path))
            found.register_for_auto_class(auto_class=auto)  # type: ignore[attr-defined]
            return factory.add_generation_mixin_to_remote_model(found)
        if type(config) not in auto._model_mapping:
            if reference:
                raise self._folder.needs_trust()
            raise UsageError(
                f"{auto.__name__} has no class for {self._folder.source}, whose model type is "
                f"{shown(config.model_type)}. Leave model_class out, or give another."
            )
        found = factory._get_model_class(config, auto._model_mapping)
        if getattr(found, "config_class", None) is config.sub_configs.get("text_config", False):
            self._config = config.get_text_config()  # the language model of a multimodal one
            if (quantization := getattr(config, "quantization_config", None)) is not None:
                self._config.quantization_config = quantization
        return found

    def _generation_config(self) -> Any:
        from transformers import GenerationConfig

        path = str(self._folder.path)
        if "generation_config.json" in self._folder.names:
            return GenerationConfig.from_pretrained(path)
        return GenerationConfig.from_pretrained(path, CONFIG, _from_model_config=True)
