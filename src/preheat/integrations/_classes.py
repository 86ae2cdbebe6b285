"""Which of transformers' classes builds a model, and from which config."""

from collections.abc import Mapping
from typing import Any

from preheat._errors import UsageError
from preheat._units import shown
from preheat.integrations._loading import CONFIG, Folder, internal


def read_config(
    folder: Folder, trusted: bool, options: Mapping[str, Any], kind: Any = None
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


def given_class(given: type | str) -> Any:
    """A model class or an Auto class."""
    import transformers

    found: Any = getattr(transformers, given, None) if isinstance(given, str) else given
    if not isinstance(found, type) or not (_is_model(found) or hasattr(found, "from_config")):
        raise UsageError(
            f"{shown(given)} is not a model class of transformers. Give one such as "
            "model_class='AutoModelForCausalLM' or 'LlamaForCausalLM'."
        )
    return found


def named_class(folder: Folder, config: Any, trusted: bool) -> Any:
    """The model class or Auto class that the config asks for."""
    import transformers

    names = config.architectures or []
    for auto, reference in _own_code(config).items():
        if auto.startswith("AutoModel") and str(reference).rpartition(".")[2] in names:
            if trusted:
                return given_class(auto)
            if not any(hasattr(transformers, name) for name in names):
                raise folder.needs_trust()
    for name in names:
        found = getattr(transformers, name, None)
        fits = isinstance(config, getattr(found, "config_class", None) or ())
        # Renamed since, as LLaMAForCausalLM was, or another type's: then the model type decides.
        auto = "AutoModelFor" + name.rpartition("For")[2]
        if not fits and hasattr(transformers, auto):
            return given_class(auto)
        if found is not None:
            return given_class(name)
    raise UsageError(
        f"The {CONFIG} of {folder.source} names no class that transformers has. "
        "Pass one, such as model_class='AutoModelForCausalLM'."
    )


def concrete(kind: Any, folder: Folder, config: Any, trusted: bool) -> tuple[Any, Any]:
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
