"""From a running fetch to tensors on a device, block by block."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from preheat._frameworks import DeviceLink, StagingRing
from preheat._manifest import BLOCK_SIZE, TensorInfo
from preheat._transfer import CallContext, Fetch, Layout


class _BlockCopy(NamedTuple):
    """One block of a tensor, to be sent to the device."""

    position: int
    """The wanted bytes before it in its file. A transfer serves the files in turn by this."""
    layout: Layout
    info: TensorInfo
    at: int


@contextlib.contextmanager
def freed_on_error(tensors: dict[str, Any]) -> Iterator[None]:
    """Empty the dict after an error, whose traceback would hold their memory through a retry."""
    try:
        yield
    except BaseException:
        tensors.clear()
        raise


def to_device(
    link: DeviceLink, fetch: Fetch, wanted: Mapping[Layout, Sequence[TensorInfo]], call: CallContext
) -> dict[str, Any]:
    """The tensors, on the device. They are provisional until `fetch.wait()` returns.

    All are allocated first, so a device that is too small fails before the download ends.
    """
    infos = [info for some in wanted.values() for info in some]
    tensors = dict(zip([info.name for info in infos], link.allocate(infos), strict=True))
    with freed_on_error(tensors), StagingRing(link, sum(info.size for info in infos)) as ring:
        for _, layout, info, at in _steps(wanted):
            call.tick()
            data, start = fetch[layout], info.offset + at
            size = min(info.size - at, BLOCK_SIZE)
            if not data.has(start, start + size):
                ring.flush()  # the device works while this waits
                fetch.wait_for(layout, start, start + size)
            ring.send(data.read_into, start, size, tensors[info.name], at)
    return tensors


def _steps(wanted: Mapping[Layout, Sequence[TensorInfo]]) -> list[_BlockCopy]:
    steps = []
    for layout, infos in wanted.items():
        position = 0
        for info in sorted(infos, key=lambda info: info.offset):
            steps += [
                _BlockCopy(position + at, layout, info, at)
                for at in range(0, info.size, BLOCK_SIZE)
            ]
            position += info.size
    return sorted(steps, key=lambda step: step.position)
