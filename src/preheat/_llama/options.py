"""The options of llama.cpp that decide where a tensor goes, read as llama.cpp reads them.

Its config files apply first, then `LLAMA_ARG_*`, then the arguments. A later value replaces an
earlier one, but overrides add up, and the first that matches a tensor wins.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from preheat._errors import UsageError
from preheat._units import shown

MOST_DEVICES = 16
"""llama.cpp's own limit on the length of a split."""

# By the variable's name, in the order in which llama.cpp applies the variables.
_FLAGS = {
    "RPC": ("--rpc",),
    "LOAD_MODE": ("-lm", "--load-mode"),
    "DEVICE": ("-dev", "--device"),
    "OVERRIDE_TENSOR": ("-ot", "--override-tensor"),
    "CPU_MOE": ("-cmoe", "--cpu-moe"),
    "N_CPU_MOE": ("-ncmoe", "--n-cpu-moe"),
    "N_CPU_FFN": ("-ncffn", "--n-cpu-ffn"),
    "N_GPU_LAYERS": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "SPLIT_MODE": ("-sm", "--split-mode"),
    "TENSOR_SPLIT": ("-ts", "--tensor-split"),
    "MAIN_GPU": ("-mg", "--main-gpu"),
    "FIT": ("-fit", "--fit"),
    "MODEL": ("-m", "--model"),
    "SHARD": ("--ple", "--shard"),
    "MODEL_URL": ("-mu", "--model-url"),
    "DOCKER_REPO": ("-dr", "--docker-repo"),
    "HF_REPO": ("-hf", "-hfr", "--hf-repo"),
}
_PREFIX = "LLAMA_ARG_"
VARIABLES = frozenset(_PREFIX + key for key in _FLAGS)
_BY_FLAG = {flag: key for key, flags in _FLAGS.items() for flag in flags}
_BY_CONFIG_KEY = {flag.lstrip("-"): key for flag, key in _BY_FLAG.items()} | {
    _PREFIX + key: key for key in _FLAGS
}
_BY_CONFIG_KEY |= dict.fromkeys(("a", "alias", _PREFIX + "ALIAS"), "ALIAS")
# These are looked at, and stay in the command.
_NOTED = {"--override-kv": "OVERRIDE_KV", "-a": "ALIAS", "--alias": "ALIAS"}
_OTHER_MODEL = ("MODEL", "SHARD", "MODEL_URL", "DOCKER_REPO", "HF_REPO")
# What follows these is the user's own text, even where it looks like a flag.
_TAKE_TEXT = re.compile(
    r"-p|-r|-a|-sys|--(system-|reverse-)?prompt|--in-(pre|suf)fix|--alias|--api-key|--grammar"
    r"|--override-kv"
)
# Each of these sets a model of the hub, which llama.cpp would load instead of the stub.
_PRESET = re.compile(r"--(embd|fim|gpt-oss|vision)-[\w.-]+-(default|spec)")
# Placement is worked out from these keys as the header has them.
_SHAPING_KEY = re.compile(r"general\.architecture(?==)|[\w.-]+\.(block_count|nextn_predict_layers)")
_TRUE = ("on", "enabled", "true", "1")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE = r"\.ffn_(up|down|gate)\."
_MOST_LAYERS = 4096  # llama.cpp takes no more overrides, and makes one of each layer
_CLASSES = {"digit": "0-9", "alpha": "A-Za-z", "alnum": "A-Za-z0-9", "lower": "a-z", "upper": "A-Z"}
_CONFIG_LINE = re.compile(r"\[([^\]]*)\].*|([A-Za-z_][\w.-]*)[ \t]*=([^;#]*).*")


class Override(NamedTuple):
    """One pattern of `--override-tensor`."""

    pattern: str
    buffer: str
    """`CPU`, `CUDA0`, `RPC0[host:port]`."""
    regex: re.Pattern[str]


@dataclass
class LlamaOptions:
    """What a command's options say about placement."""

    rpc: list[str] = field(default_factory=list)
    devices: list[str] | None = None
    overrides: list[Override] = field(default_factory=list)
    gpu_layers: int | None = None
    """None is all of them."""
    split_mode: str = "layer"
    split: list[float] | None = None
    main_gpu: int = 0
    load_mode: str | None = None
    fit: bool = False
    has_alias: bool = False
    command: list[str] = field(default_factory=list)
    """The command without the options above."""
    first_argument: int = 0
    """Where llama.cpp's own arguments start in `command`."""

    def apply(self, key: str, value: str, where: str) -> None:
        try:
            self._apply(key, value, where)
        except (ValueError, OverflowError, RecursionError, re.error, FutureWarning) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"Cannot use {shown(value)} for {where}: {error}.") from None

    def _apply(self, key: str, value: str, where: str) -> None:
        match key:
            case "RPC":
                self.rpc.append(value)
            case "LOAD_MODE":
                self.load_mode = value
            case "DEVICE":
                self.devices = [] if value == "none" else value.split(",")
            case "OVERRIDE_TENSOR":
                self.overrides += map(_override, value.split(","))
            case "CPU_MOE" if value in _TRUE:
                self.overrides.append(_override(f"{_EXPERTS}=CPU"))
            case "N_CPU_MOE" | "N_CPU_FFN":
                if not 0 <= (count := _whole(value)) <= _MOST_LAYERS:
                    raise ValueError(f"it must lie between 0 and {_MOST_LAYERS}")
                layers = "|".join(map(str, range(count)))
                kind = _EXPERTS if key == "N_CPU_MOE" else _DENSE
                self.overrides += [_override(rf"blk\.({layers}){kind}=CPU")] if count else []
            case "N_GPU_LAYERS":
                count = -1 if value in ("auto", "all") else _whole(value)
                self.gpu_layers = None if count < 0 else count
            case "SPLIT_MODE":
                if value not in ("none", "layer", "row", "tensor"):
                    raise ValueError("it must be none, layer, row or tensor")
                self.split_mode = value
            case "TENSOR_SPLIT":
                self.split = _split(value)
            case "MAIN_GPU":
                self.main_gpu = _whole(value)
            case "FIT":
                self.fit = value in _TRUE
            case "ALIAS":
                self.has_alias = True
            case "OVERRIDE_KV" if found := _SHAPING_KEY.search(value):
                raise ValueError(f"the layers' places depend on {found[0]}, so change the file")
            case _ if key in _OTHER_MODEL:
                raise UsageError(
                    f"{where} names a model, but Preheat gives the program the model that SOURCE "
                    "names. Leave it out."
                )


def read(
    command: Sequence[str],
    environ: Mapping[str, str],
    *,
    program: bool = True,
    has_model: bool = False,
) -> LlamaOptions:
    """What llama.cpp would make of a command, or without a `program` of its arguments alone."""
    options = LlamaOptions()
    for key, value, where in _configured(environ):
        if key == "RPC":
            raise UsageError(
                f"{where} would connect llama.cpp to workers directly, and a stub must not reach "
                "them that way. Remove it, and give the workers with --rpc."
            )
        if key != "MODEL":  # a default, which the stub replaces
            options.apply(key, value, where)
    for key in _FLAGS:
        if _PREFIX + key in environ:
            options.apply(key, environ[_PREFIX + key], _PREFIX + key)

    options.first_argument = first = _first_argument(command) if program else 0
    options.command = list(command[:first])
    arguments = iter(command[first:])
    for argument in arguments:
        flag = argument.replace("_", "-") if argument.startswith("--") else argument
        if _PRESET.fullmatch(flag):
            options.apply("HF_REPO", "", argument)
        elif flag not in _BY_FLAG:
            options.command.append(argument)
            if _TAKE_TEXT.fullmatch(flag) and (text := next(arguments, None)) is not None:
                options.command.append(text)
                if flag in _NOTED:
                    options.apply(_NOTED[flag], text, argument)
        elif (given := "1" if _BY_FLAG[flag] == "CPU_MOE" else next(arguments, None)) is None:
            raise UsageError(f"{argument} needs a value.")
        elif not (has_model and _BY_FLAG[flag] == "MODEL"):
            options.apply(_BY_FLAG[flag], given, argument)
    return options


def _first_argument(command: Sequence[str]) -> int:
    """What precedes llama.cpp's program, as in `numactl -m 0 llama-server`, is not its own."""
    for index, word in enumerate(command):
        if re.fullmatch(r"llama(-[\w-]+)?", Path(word).name):
            has_verb = (
                Path(word).name == "llama" and "".join(command[index + 1 : index + 2]).isalpha()
            )
            return index + 1 + has_verb  # as in `llama serve`
        if word in _BY_FLAG and word != "-m":
            break
    return min(1, len(command))


def _whole(value: str) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", value):
        raise ValueError("it is not a whole number")
    return int(value)


def _split(value: str) -> list[float]:
    form = f"give up to {MOST_DEVICES} proportions with commas between, such as 3,1"
    try:
        split = [float(part) for part in re.split(r"[,/]+", value.rstrip(",/"))]
    except ValueError:
        raise ValueError(form) from None
    # llama.cpp holds them as float32.
    if len(split) > MOST_DEVICES or not all(x == 0 or 1e-30 < x < 1e30 for x in split):
        raise ValueError(form)
    return split


def _override(text: str) -> Override:
    pattern, equals, buffer = text.partition("=")
    if not equals or not buffer:
        raise ValueError("an override is PATTERN=BUFFER, such as 'exps=CPU'")
    # C++ and Python read a pattern alike, but for named classes. Python warns of any that remain.
    python = re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        return Override(pattern, buffer, re.compile(python, re.ASCII))


def _configured(environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """What the config files set: the option, its value, and where it stands."""
    home = environ.get("XDG_CONFIG_HOME") or Path(environ.get("HOME") or Path.home()) / ".config"
    for path in (Path("/etc/llama.cpp/config.ini"), Path(home) / "llama.cpp" / "config.ini"):
        sections: dict[str, dict[str, tuple[str, str]]] = {"*": {}, "default": {}}
        section = sections["default"]
        with contextlib.suppress(OSError):  # llama.cpp reports a file that it cannot read
            for line in path.read_text("utf-8", "replace").splitlines():
                if (found := _CONFIG_LINE.fullmatch(line)) and found[1] is not None:
                    section = sections[found[1].strip() or "default"] = {}
                elif found and found[2] in _BY_CONFIG_KEY:
                    section[_BY_CONFIG_KEY[found[2]]] = (found[3].strip(), found[2])
        for name in ("*", "default"):
            for key in sorted(sections[name], key=lambda key: _FLAGS.get(key, (key,))[0]):
                value, written = sections[name][key]
                # In a config file, llama.cpp takes a switch as on whatever its value.
                yield key, "1" if key == "CPU_MOE" else value, f"`{written}` in {path}"
