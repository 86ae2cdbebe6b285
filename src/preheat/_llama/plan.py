"""Where one model's tensors go: a run's plan, the arguments that pin it, and a worker's share."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from preheat._errors import Error, UsageError
from preheat._formats.rules import quote
from preheat._llama import placement, program
from preheat._llama.options import LlamaOptions, read
from preheat._llama.placement import LlamaDevice, Placement
from preheat._llama.stub import can_stub
from preheat._llama.weights import GgufModel, Tensor
from preheat._selection import LayerRange, Rank, Selection
from preheat._selection.selection import OUTSIDE_SPAN
from preheat._units import shown

_BUFFER = re.compile(r"(RPC[0-9]+)\[([^\]]*)\]")
_DEVICE = re.compile(r"(^|[,=])RPC[0-9]+($|[,[])")
_HERE = "here"


class PlacementError(Error):
    """llama.cpp would not send a stubbed tensor to a worker."""


def misplaced(names: set[str], outcome: str) -> PlacementError:
    first = min(names)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return PlacementError(
        f"llama.cpp keeps {quote(first)}{more} off the workers, and the main host does not "
        f"have their data. {outcome}\nGive every option that places tensors after `--`, where "
        "Preheat sees it, not inside a script. To keep a tensor on the main host, add "
        "`-ot 'NAME=CPU'`."
    )


@dataclass
class RunPlan:
    """A run's devices, and each tensor's place."""

    weights: GgufModel
    options: LlamaOptions
    workers: Mapping[str, Sequence[int]]
    """The free memory of each one's devices."""
    devices: list[LlamaDevice]
    """Those that share the layers."""
    split: list[float]
    names_devices: bool
    """Whether `devices` is the whole list, or only its start."""
    placement: Placement

    @classmethod
    def make(
        cls,
        weights: GgufModel,
        options: LlamaOptions,
        workers: Mapping[str, Sequence[int]],
        environ: Mapping[str, str],
    ) -> "RunPlan":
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
            local = [LlamaDevice(f"GPU{n}", f"GPU{n}") for n in range(len(split) - len(remote))]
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

        command = [*map(relayed, [*options.command, *pins, *self._overrides()])]
        # `--rpc` has to precede any option that names a worker's device.
        naming = (
            at
            for at in range(options.first_argument, len(command) - 1)
            if command[at].startswith("-") and _DEVICE.search(command[at + 1])
        )
        at = next(naming, len(command))
        return [*command[:at], "--rpc", ",".join(ports.values()), *command[at:]]

    def audit(
        self, command: Sequence[str], environ: Mapping[str, str], ports: Mapping[str, str]
    ) -> None:
        """Raise if what a script made of the command would take a stubbed tensor past the relay.

        The relay holds back a worker's first computation, but a program that keeps every layer on
        the main host never asks for one.
        """
        relayed = {ports[worker]: free for worker, free in self.workers.items()}
        real = read(command, environ, has_model=True)
        if others := set(",".join(real.rpc).split(",")) - relayed.keys() - {""}:
            raise PlacementError(
                f"A script gives llama.cpp the worker {shown(min(others))} directly, and a stub "
                "must not reach it that way. It was stopped before it loaded anything.\n"
                "Give every worker with Preheat's --rpc."
            )
        real.first_argument = 0  # so that no program is asked for its devices
        remote = RunPlan.make(self.weights, real, relayed, environ).placement.remote
        if left := self.due - remote.keys():
            raise misplaced(left, "It was stopped before it loaded anything.")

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


def share_of(
    weights: GgufModel,
    selection: Selection,
    options: LlamaOptions,
    places: Collection[int] = (),
    address: str | None = None,
) -> list[Tensor]:
    """What llama.cpp sends to the worker that has these layers, this stage or these `places`.

    `address` is the worker's own, as overrides name it.
    """
    count = placement.count_layers(weights.metadata, weights.source)
    mine: Collection[int] = range(count + 1)
    if places or isinstance(selection.stage, Rank):
        split = options.split or []
        if isinstance(selection.stage, Rank):
            split, places = [1.0] * selection.stage.world, [selection.stage.rank]
        if not any(split) or max(places) >= len(split):
            raise UsageError(
                "--place counts from zero in a split. Give the same --tensor-split as on the "
                "main host, with a number for that place: --tensor-split 1,1 --place 1"
            )
        assigned = placement.assign(count, options.gpu_layers, split)
        mine = {layer for layer, place in enumerate(assigned) if place in places}
    elif isinstance(selection.stage, LayerRange):
        mine = _layers([selection.stage], count)
        mine |= {count} if count - 1 in mine else set()
    elif selection.layers is not None:
        mine = _layers(selection.layers, count)

    here = LlamaDevice(_HERE, _HERE, _HERE)
    targets = {o.buffer for o in options.overrides if o.buffer.startswith("RPC")}
    if targets and address is None:
        raise UsageError(
            f"An override names {min(targets)}. Say with --address HOST:PORT which worker this is."
        )
    devices = [LlamaDevice(it, it, _HERE if it.endswith(f"[{address}]") else it) for it in targets]
    layers = [here if layer in mine else None for layer in range(count + 1)]
    placed = placement.place(weights.tensors, weights.metadata, layers, options, devices)
    return [tensor for name in placed.share(_HERE) if (tensor := weights.tensors[name]).size]


def _layers(spans: Sequence[LayerRange], count: int) -> set[int]:
    layers: set[int] = set()
    for span in spans:
        if (span.start or 0) >= count or (span.stop or 0) > count:
            raise UsageError(f"The model has the layers 0:{count}, and {span} is not among them.")
        if span == OUTSIDE_SPAN:  # of which only the output is ever sent to a worker
            layers.add(count)
        else:
            layers.update(range(count)[span.start : span.stop : span.step])
    return layers
