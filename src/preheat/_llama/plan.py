"""One run's plan: its devices, where each tensor goes, and the arguments that pin that."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from preheat._llama import placement, program
from preheat._llama.options import Options
from preheat._llama.placement import Device, Placement
from preheat._llama.stub import can_stub
from preheat._llama.weights import Weights

_BUFFER = re.compile(r"(RPC[0-9]+)\[([^\]]*)\]")
_DEVICE = re.compile(r"(^|[,=])RPC[0-9]+($|[,[])")


@dataclass
class Plan:
    weights: Weights
    options: Options
    workers: Mapping[str, Sequence[int]]
    """The free memory of each one's devices."""
    devices: list[Device]
    """Those that share the layers."""
    split: list[float]
    names_devices: bool
    """Whether `devices` is the whole list, or only its start."""
    placement: Placement

    @classmethod
    def make(
        cls,
        weights: Weights,
        options: Options,
        workers: Mapping[str, Sequence[int]],
        environ: Mapping[str, str],
    ) -> "Plan":
        remote = placement.rpc_devices(workers)
        split, single = options.split or [], options.split_mode == "none"
        # Workers come first in llama.cpp's order, so the host's own devices may not matter.
        if options.devices is not None:
            matters = not single and any(not name.startswith("RPC") for name in options.devices)
            matters = matters and not any(split)
        elif single:
            matters = options.main_gpu >= len(remote)
        else:
            matters = not any(split) or any(split[len(remote) :])
        own = options.command[: options.first_argument]
        local = program.local_devices(own, environ) if matters and own else []
        if not own and options.devices is None:  # a dry run without a program
            local = [Device(f"GPU{n}", f"GPU{n}") for n in range(len(split) - len(remote))]
        devices = placement.in_use([*remote, *local], options)
        pinned = placement.pin_split(devices, options)
        count = placement.count_layers(weights.metadata, weights.source)
        layers = [
            None if index is None else devices[index]
            for index in placement.assign(count, options.gpu_layers, pinned)
        ]
        placed = placement.place(weights.tensors, weights.metadata, layers, options, remote)
        placed.local.update(name for name, t in weights.tensors.items() if not can_stub(t))
        names_devices = options.devices is not None or not any(split) or single
        return cls(weights, options, workers, devices, pinned, names_devices, placed)

    @property
    def stubbed(self) -> set[str]:
        return self.placement.remote.keys() - self.placement.local

    @property
    def due(self) -> set[str]:
        """What has to be on a worker before anything is computed."""
        return self.stubbed - self.placement.optional

    def command(self, model: str, ports: Mapping[str, str]) -> list[str]:
        """The user's command, for a stub and the relay's `ports`, with nothing left to chance."""
        options = self.options
        pins = ["--model", model, "--fit", "off", *self._layers()]
        if self.names_devices:
            pins += ["--device", ",".join(device.name for device in self.devices) or "none"]
        if self.devices:
            pins += ["--tensor-split", self.split_text]
        pins += ["--split-mode", options.split_mode]
        if options.split_mode == "none":
            pins += ["--main-gpu", "0"]
        elif options.main_gpu:
            pins += ["--main-gpu", str(options.main_gpu)]
        # A mapped stub would have all of its holes in memory, as pages of zeros.
        pins += ["--load-mode", options.load_mode or "dio"]

        def relayed(argument: str) -> str:
            return _BUFFER.sub(lambda it: f"{it[1]}[{ports.get(it[2], it[2])}]", argument)

        command = [*options.command, *pins, *self._overrides()]
        return with_workers([*map(relayed, command)], options.first_argument, ports.values())

    def _layers(self) -> list[str]:
        count = self.options.gpu_layers
        return ["--n-gpu-layers", "all" if count is None else str(count)]

    @property
    def split_text(self) -> str:
        return ",".join(f"{share:.9g}" for share in self.split)  # nine digits keep a float32

    def _overrides(self) -> list[str]:
        overrides = ",".join(f"{it.pattern}={it.buffer}" for it in self.options.overrides)
        return ["--override-tensor", overrides] if overrides else []

    def seed_command(self, worker: str) -> str | None:
        """What to run on a worker, to fill its cache with just its share."""
        if not self.placement.share(worker):
            return None
        places = [str(n) for n, device in enumerate(self.devices) if device.worker == worker]
        split = self.split_text
        if not places:  # it has only what overrides give it
            split, places = f"{split or 1},0", [str(max(len(self.devices), 1))]
        words = ["preheat", "llama", "seed", self.weights.source]
        words += ["--tensor-split", split, "--place", ",".join(places)]
        if any(it.buffer.startswith("RPC") for it in self.options.overrides):
            words += ["--address", worker]
        layers = [] if self.options.gpu_layers is None else self._layers()
        own = [*layers, *self._overrides()]
        return shlex.join([*words, "--", *own] if own else words)


def with_workers(command: Sequence[str], first: int, addresses: Iterable[str]) -> list[str]:
    """The command with `--rpc`, which has to precede any option that names a worker's device."""
    naming = (
        at
        for at in range(first, len(command) - 1)
        if command[at].startswith("-") and _DEVICE.search(command[at + 1])
    )
    at = next(naming, len(command))
    return [*command[:at], "--rpc", ",".join(addresses), *command[at:]]
