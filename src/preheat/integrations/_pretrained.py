"""From a transformers model's small files and its tensors to the model."""

from collections.abc import Collection, Mapping
from typing import Any

from preheat._cache import OpenedModel
from preheat._errors import FormatError, UsageError, warn
from preheat._formats.names import join
from preheat._frameworks import get_framework
from preheat._selection.stacks import listed
from preheat._units import shown
from preheat.integrations._loading import CONFIG, ConfigFolder, internal
from preheat.integrations._stock_name import StockName

# The config would swallow these, where the model has to see them.
_FOR_THE_MODEL = ("dtype", "torch_dtype", "quantization_config", "generation_config")


class PretrainedBuilder:
    """Builds a transformers model, having done its slow imports before the weights are there."""

    def __init__(
        self,
        folder: ConfigFolder,
        name: StockName,
        model_class: type | str | None,
        device: object,
        trusted: bool,
        options: Mapping[str, Any],
    ) -> None:
        self._folder, self._name = folder, name
        self._torch: Any = get_framework("torch", device)
        rest = dict(options)
        self._wants_report = rest.pop("output_loading_info", False)
        own = {key: rest.pop(key) for key in _FOR_THE_MODEL if key in rest}
        config = rest.pop("config", None)
        with folder.explained("the model", "transformers"):
            kind = None if model_class is None else _given_class(model_class)
            if config is None:
                config_class = getattr(kind, "config_class", None)
                config, rest = read_config(folder, trusted, rest, config_class)
            elif not hasattr(config, "model_type"):
                raise UsageError(f"Cannot use config {shown(config)}. Give a config object.")
            kind = kind or _named_class(folder, config, trusted)
            self._class, self._config = _concrete(kind, folder, config, trusted)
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
        self._name.give_to(model)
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


def read_config(
    folder: ConfigFolder, trusted: bool, options: Mapping[str, Any], kind: Any = None
) -> tuple[Any, dict[str, Any]]:
    """The config, and the options that are not its own. `kind` is a config class."""
    raw = folder.config()
    with folder.explained("the config", "transformers"):
        import transformers

        if kind is None:
            is_known = raw.get("model_type") in transformers.CONFIG_MAPPING
            if not is_known and not trusted and "auto_map" in raw:
                raise folder.needs_trust()
            # Never None, or transformers would ask on the terminal.
            options = {**options, "trust_remote_code": bool(trusted)}
        config, rest = (kind or transformers.AutoConfig).from_pretrained(
            str(folder.path), return_unused_kwargs=True, **options
        )
    config.name_or_path = folder.source
    rest.pop("name_or_path", None)
    return config, rest


def _given_class(given: type | str) -> Any:
    """A model class or an Auto class."""
    import transformers

    found: Any = getattr(transformers, given, None) if isinstance(given, str) else given
    if not isinstance(found, type) or not (_is_model(found) or hasattr(found, "from_config")):
        raise UsageError(
            f"{shown(given)} is not a model class of transformers. Give one such as "
            "model_class='AutoModelForCausalLM' or 'LlamaForCausalLM'."
        )
    return found


def _named_class(folder: ConfigFolder, config: Any, trusted: bool) -> Any:
    """The model class or Auto class that the config asks for."""
    import transformers

    names = config.architectures or []
    for auto, reference in _own_code(config).items():
        if auto.startswith("AutoModel") and str(reference).rpartition(".")[2] in names:
            if trusted:
                return _given_class(auto)
            if not any(hasattr(transformers, name) for name in names):
                raise folder.needs_trust()
    for name in names:
        found = getattr(transformers, name, None)
        fits = isinstance(config, getattr(found, "config_class", None) or ())
        # Renamed since, as LLaMAForCausalLM was, or another type's: then the model type decides.
        auto = "AutoModelFor" + name.rpartition("For")[2]
        if not fits and hasattr(transformers, auto):
            return _given_class(auto)
        if found is not None:
            return _given_class(name)
    raise UsageError(
        f"The {CONFIG} of {folder.source} names no class that transformers has. "
        "Pass one, such as model_class='AutoModelForCausalLM'."
    )


def _concrete(kind: Any, folder: ConfigFolder, config: Any, trusted: bool) -> tuple[Any, Any]:
    """A model class and its config. An Auto class takes no tensors, so this picks as it would."""
    if _is_model(kind):
        return kind, config
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto import auto_factory

    reference = _own_code(config).get(kind.__name__)
    if reference and trusted:
        found: Any = get_class_from_dynamic_module(reference, str(folder.path))
        found.register_for_auto_class(auto_class=kind)
        return internal(auto_factory, "add_generation_mixin_to_remote_model")(found), config
    mapping = internal(kind, "_model_mapping")
    if type(config) not in mapping:
        if reference:
            raise folder.needs_trust()
        raise UsageError(
            f"{kind.__name__} has no class for {folder.source}, whose model type is "
            f"{shown(config.model_type)}. Give another as model_class."
        )
    found = mapping[type(config)]
    if isinstance(found, list | tuple):
        found = next((it for it in found if it.__name__ in (config.architectures or ())), found[0])
    if getattr(found, "config_class", None) is not config.sub_configs.get("text_config", False):
        return found, config
    text = config.get_text_config()  # the language model of a multimodal one
    if (quantization := getattr(config, "quantization_config", None)) is not None:
        text.quantization_config = quantization
    return found, text


def _is_model(kind: type) -> bool:
    from transformers import PreTrainedModel

    return issubclass(kind, PreTrainedModel)


def _own_code(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "auto_map", None) or {})
