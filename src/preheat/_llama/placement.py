"""Where llama.cpp will put each tensor. Pure functions."""

import re
import struct
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from preheat._errors import FormatError, UsageError
from preheat._llama.options import MOST_DEVICES, LlamaOptions

_LAYER = re.compile(r"(?:enc\.|dec\.)?blk\.([0-9]{1,9})\.")
_OUTPUT = re.compile(r"(?:output|output_norm)\.(?:weight|bias)")
_EMBEDDING = "token_embd.weight"
_NEVER_LOADED = re.compile(r"dec\.blk\.[0-9]+\.cross_attn_rel_b\.")
_MOST_LAYERS = 1 << 16


class LlamaDevice(NamedTuple):
    """A worker's device, or one of the main host's GPUs."""

    name: str
    """As `--device` takes it: `RPC1`, `CUDA0`."""
    buffer: str
    """As `--override-tensor` takes it: `RPC0[host:port]`, `CUDA0`."""
    worker: str | None = None
    """Its worker's address, or None on the main host."""
    free: int = 0


@dataclass
class Placement:
    """The place of each layer and tensor."""

    layers: list[LlamaDevice | None]
    """Each layer's device, then the output's. None is the main host's CPU."""
    remote: dict[str, str] = field(default_factory=dict)
    """The worker of each tensor that goes to one."""
    local: set[str] = field(default_factory=set)
    """What the main host may read. A tied embedding is both local and remote."""
    optional: set[str] = field(default_factory=set)
    """Remote tensors that llama.cpp may leave unloaded."""

    def share(self, worker: str) -> list[str]:
        return [name for name, own in self.remote.items() if own == worker]


def rpc_devices(workers: Mapping[str, Sequence[int]]) -> list[LlamaDevice]:
    """The devices of workers with this much free memory on each, numbered as llama.cpp does."""
    devices: list[LlamaDevice] = []
    for address, memory in workers.items():
        for index, free in enumerate(memory):
            devices.append(
                LlamaDevice(f"RPC{len(devices)}", f"RPC{index}[{address}]", address, free)
            )
    return devices


def count_layers(metadata: Mapping[str, Any], model: str) -> int:
    count = metadata.get(f"{metadata.get('general.architecture')}.block_count")
    if type(count) is not int or not 0 < count <= _MOST_LAYERS:
        raise FormatError(
            f"{model} does not say how many layers it has, so it is not a model that llama.cpp "
            "runs. Name the GGUF file of the model itself, not a projector's or an adapter's."
        )
    return count


def layer_of(name: str, layers: int) -> int | None:
    """The layer that a tensor goes with, where the output is the last. None where not certain."""
    if found := _LAYER.match(name):
        return int(found[1]) if int(found[1]) < layers else None
    return layers if _OUTPUT.fullmatch(name) else None


def tied_embedding(names: Collection[str]) -> str | None:
    """The embedding, if the output layer gets a copy of it."""
    return _EMBEDDING if _EMBEDDING in names and "output.weight" not in names else None


def in_use(devices: Sequence[LlamaDevice], options: LlamaOptions) -> list[LlamaDevice]:
    """The devices that share the layers, in the order of the split."""
    if options.split_mode == "tensor":
        raise UsageError(
            "With --split-mode tensor, llama.cpp cuts every tensor up between the devices, and a "
            "worker's cache holds only whole ones.\nUse --split-mode layer, or fetch the model "
            "with `preheat pull` and run llama.cpp on that."
        )
    chosen = list(devices)
    if options.devices is not None:
        known = {device.name.lower(): device for device in devices}
        for name in options.devices:
            if name.lower().startswith("rpc") and name.lower() not in known:
                names = ", ".join(device.name for device in devices if device.worker)
                raise UsageError(f"--device names {name!r}, but the workers have only {names}.")
        chosen = [known.get(name.lower(), LlamaDevice(name, name)) for name in options.devices]
    if options.split_mode != "none" or not chosen:
        return chosen
    if options.main_gpu >= len(chosen):
        raise UsageError(f"--main-gpu is {options.main_gpu}, but there are {len(chosen)} devices.")
    return [chosen[options.main_gpu]] if options.main_gpu >= 0 else []


def pin_split(devices: Sequence[LlamaDevice], options: LlamaOptions) -> list[float]:
    """A share for each device: the user's, or else llama.cpp's own choice, by free memory."""
    if len(devices) > MOST_DEVICES:
        raise UsageError(f"llama.cpp splits a model over at most {MOST_DEVICES} devices.")
    split = [*(options.split or ()), *[0.0] * len(devices)][: len(devices)]
    if not any(split):
        split = [float(device.free >> 20) for device in devices]
    return [_single(share) for share in (split if any(split) else [1.0] * len(devices))]


def _single(number: float) -> float:
    """llama.cpp counts in float32, and a layer on a boundary goes where that rounding sends it."""
    return float(struct.unpack("f", struct.pack("f", number))[0])


def assign(layers: int, gpu_layers: int | None, split: Sequence[float]) -> list[int | None]:
    """The index in `split` of each layer's device, then the output's. None is the CPU."""
    offloaded = layers + 1 if gpu_layers is None else min(gpu_layers, layers + 1)
    if not split:
        offloaded = 0
    sums: list[float] = []
    for share in split:
        sums.append(_single((sums[-1] if sums else 0.0) + _single(share)))
    bounds = [_single(value / sums[-1]) for value in sums]
    places = [bisect_right(bounds, _single(index / offloaded)) for index in range(offloaded)]
    return [*[None] * (layers + 1 - offloaded), *places]


def place(
    names: Collection[str],
    metadata: Mapping[str, Any],
    layers: Sequence[LlamaDevice | None],
    options: LlamaOptions,
    devices: Sequence[LlamaDevice],
) -> Placement:
    """Each tensor's place. One whose place is in any doubt is local: it may still be sent."""
    placement = Placement(list(layers))
    count = len(layers) - 1
    buffers = {device.buffer: device.worker for device in devices}
    for target in (override.buffer for override in options.overrides):
        if target.startswith("RPC") and target not in buffers:
            known = ", ".join(buffer for buffer, worker in buffers.items() if worker)
            raise UsageError(
                f"--override-tensor names {target!r}, but the workers have only {known}."
            )
    # The last layers may predict further tokens, and are loaded only if the program uses that.
    drafting = metadata.get(f"{metadata.get('general.architecture')}.nextn_predict_layers")
    trunk = count - drafting if type(drafting) is int and 0 < drafting < count else count
    tied = tied_embedding(names)

    for name in names:
        layer = layer_of(name, count)
        override = next((o for o in options.overrides if o.regex.search(name)), None)
        if override is not None and (layer is not None or name == _EMBEDDING):
            worker = buffers.get(override.buffer)
        elif layer is not None or name == tied:
            device = layers[count if layer is None else layer]
            worker = device.worker if device else None
        else:
            worker = None
        if worker is None or (layer is None and override is None):
            placement.local.add(name)
        if worker is not None:
            placement.remote[name] = worker
            if (layer is not None and trunk <= layer < count) or _NEVER_LOADED.match(name):
                placement.optional.add(name)
    return placement
