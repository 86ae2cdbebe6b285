"""torch's ways to a device. All that is particular to CUDA is in `StreamLink`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from preheat._errors import FrameworkError
from preheat._frameworks.base import first_sentence
from preheat._manifest import TensorInfo

Form = Callable[[TensorInfo], tuple[torch.dtype, tuple[int, ...]]]


@contextlib.contextmanager
def moving_to(device: torch.device) -> Iterator[None]:
    """Makes a GPU the current one. Leaving a stream's context selects the current one again, and
    CUDA starts what is selected: each rank would otherwise take memory on the first GPU."""
    select = getattr(getattr(torch, device.type, None), "device", contextlib.nullcontext)
    try:
        with select(device):
            yield
    except (RuntimeError, TypeError, ValueError) as error:
        raise FrameworkError(
            f"Cannot move the tensors to {device}: {first_sentence(error)} "
            "Select fewer layers, or load them on 'cpu'."
        ) from error


def _bytes_of(tensor: torch.Tensor, at: int, size: int) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)[at : at + size]


class PlainLink:
    """For MPS, whose memory is the host's and which has no side streams: each copy blocks."""

    def __init__(self, device: torch.device, form: Form) -> None:
        self._device, self._form = device, form

    def allocate(self, infos: list[TensorInfo]) -> list[Any]:
        with moving_to(self._device):
            forms = map(self._form, infos)
            return [torch.empty(shape, dtype=dtype, device=self._device) for dtype, shape in forms]

    def buffer(self, size: int) -> memoryview:
        with moving_to(self._device):
            # torch keeps pinned memory for the next call, so only the first pays for pinning it.
            pin = self._device.type == "cuda"
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin).numpy().data

    def copy(self, source: memoryview, tensor: Any, at: int) -> None:
        with moving_to(self._device):
            _bytes_of(tensor, at, len(source)).copy_(torch.frombuffer(source, dtype=torch.uint8))

    def fence(self) -> Callable[[], object]:
        return lambda: None


class StreamLink(PlainLink):
    """Copies on a side stream. `torch.cpu` mimics these calls, so they also run without a GPU."""

    def __init__(self, device: torch.device, form: Form) -> None:
        super().__init__(device, form)
        self._backend = getattr(torch, device.type)
        with moving_to(device):
            self._stream = self._backend.Stream(device)

    def allocate(self, infos: list[TensorInfo]) -> list[Any]:
        # They belong to the caller's stream, where work on their memory's last owner may be queued.
        tensors = super().allocate(infos)
        with moving_to(self._device):
            self._stream.wait_stream(self._backend.current_stream(self._device))
            for tensor in tensors:
                if tensor.is_cuda:
                    # If Ctrl-C skips the last wait, the memory is not reused under a copy.
                    tensor.record_stream(self._stream)
        return tensors

    def copy(self, source: memoryview, tensor: Any, at: int) -> None:
        # The driver knows pinned memory by its address, whichever tensor wraps it.
        pinned = torch.frombuffer(source, dtype=torch.uint8)
        with moving_to(self._device), self._backend.stream(self._stream):
            _bytes_of(tensor, at, len(source)).copy_(pinned, non_blocking=True)

    def fence(self) -> Callable[[], object]:
        event = self._backend.Event()
        with moving_to(self._device):
            event.record(self._stream)

        def wait() -> None:
            with moving_to(self._device):
                event.synchronize()

        return wait
