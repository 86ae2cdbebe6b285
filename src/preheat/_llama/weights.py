"""A GGUF model as the llama.cpp tools use it: tensors by name, and their bytes."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import NamedTuple, TypeVar

from blake3 import blake3

from preheat._cache import OpenedModel
from preheat._errors import DiscardedError, UsageError
from preheat._llama.records import joined
from preheat._manifest import Level, file_key
from preheat._model import Use
from preheat._spans import Spans
from preheat._system.threads import parallel
from preheat._transfer import SMALL_READS, CallContext, Layout, Want, Window, batches

T = TypeVar("T")

END_SIZE = 512


class Tensor(NamedTuple):
    """Where a tensor lies. One with no name is the padding between two."""

    name: str
    layout: Layout
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class FetchedTensor(NamedTuple):
    """A tensor's bytes, and how far they were checked on their way."""

    tensor: Tensor
    data: memoryview
    level: Level


class GgufModel:
    """A GGUF model's tensors, for any thread. `call` counts what is fetched, and cancels it."""

    def __init__(self, opened: OpenedModel, call: CallContext) -> None:
        opened.identify(call, fetch=True)
        heads: list[bytes] = []
        if opened.choice.weights or opened.choice.is_ambiguous:  # then it raises: "Name one"
            shards = opened.checkpoint(call).shards
            heads = [layout.head for layout in shards.layouts(shards.paths[:1], call).values()]
        if not heads or not heads[0].startswith(b"GGUF"):
            raise UsageError(
                f"{opened.asked} is not a GGUF model, and llama.cpp runs no other. Name a .gguf "
                "file, or convert the model with llama.cpp's convert_hf_to_gguf.py."
            )
        self.opened, self.content, self.call = opened, opened.content, call
        self.source = str(opened.source.at("") if opened.is_local else opened.source)
        self._read_headers()

    def _read_headers(self) -> None:
        call = self.call
        checkpoint = self.opened.checkpoint(call)
        checkpoint.weight_map(call)  # no name may be in two parts
        self.files = list(checkpoint.shards.layouts(sorted(checkpoint.shards.paths), call).values())
        self.tensors = {
            info.name: Tensor(info.name, layout, info.offset, info.size)
            for layout in self.files
            for info in layout.tensors
        }
        header = self.files[0].header
        self.metadata = (header.metadata if header else None) or {}
        self.key = file_key(*(layout.file.key for layout in self.files))
        """Equal keys mean equal bytes."""

    def close(self) -> None:
        self.content.close()

    def cancel(self) -> None:
        self.call.cancel()

    @property
    def header_digest(self) -> str:
        return blake3(b"".join(layout.head for layout in self.files)).hexdigest()

    def restarting(self, action: Callable[[], T]) -> T:
        """Run `action`, and again, with the headers read afresh, if a file fails its hash."""

        def attempt() -> T:
            self._read_headers()
            return action()

        return self.opened.restarting(attempt)

    def discard(self, layout: Layout, problem: str) -> DiscardedError:
        """The error that makes `restarting` fetch a file again."""
        self.content.distrust(layout.file, Spans.first(layout.file.size))
        advice = "It is damaged at its origin or on the way."
        return DiscardedError(f"{problem}\n{advice}", key=layout.file.key)

    def contents(self, layout: Layout) -> list[Tensor]:
        """All of a file after its header, in order."""
        tensors = [it for it in self.tensors.values() if it.layout is layout and it.size]
        gaps = Spans([(it.offset, it.end) for it in tensors]).gaps(
            len(layout.head), layout.file.size
        )
        padding = [Tensor("", layout, start, end - start) for start, end in gaps]
        return sorted([*tensors, *padding], key=lambda tensor: tensor.offset)

    def read(self, tensor: Tensor) -> FetchedTensor:
        (fetched,) = self.stream([tensor])
        return fetched

    def stream(self, tensors: Iterable[Tensor]) -> Generator[FetchedTensor, None, None]:
        """In file order. What the cache lacks is fetched, and is not kept."""
        waiting = deque(sorted(tensors, key=lambda it: (it.layout.file.path, it.offset)))
        scan = self.content.scan(_wants(waiting), self.call.aside(), whole_tensors=True, early=True)
        with contextlib.closing(scan):
            for window in scan:
                while waiting and _lies_in(waiting[0], window):
                    yield _arrived(waiting.popleft(), window)
        assert not waiting, "a window ended inside a tensor"

    def copy(
        self, tensors: Collection[Tensor], into: Callable[[Layout], int], call: CallContext
    ) -> dict[Tensor, str]:
        """Write tensors at their own offsets into other files. The cache keeps them too.

        Returns the digests of those that were taken at first use.
        """
        unproven = {}
        wants = _wants(tensors)
        spare = {want.layout.file.key: want.spans for want in wants}
        call.expect(sum(want.spans.size for want in wants))
        for batch in batches(wants):
            with self.content.fetch(batch, call, spare=spare) as fetch:
                fetch.wait()
                for layout, spans, _ in batch:
                    data = fetch[layout]
                    for start, end in spans:
                        data.copy_to(into(layout), start, start, end)
                    for it in () if data.is_local else tensors:
                        if it.layout is layout and not data.level(it.offset, it.end):
                            blocks = data.blocks(it.offset, it.end)
                            unproven[it] = joined([block.digest for block in blocks])
        self.opened.used(Use(None, call.progress))
        self.opened.settle(spare)
        return unproven

    def ends(self, tensors: Sequence[Tensor]) -> list[bytes | None]:
        """The last bytes of each, unchecked, or None where they cannot be had by themselves."""
        return parallel(self._end, tensors, 1 if self.content.local else SMALL_READS)

    def _end(self, tensor: Tensor) -> bytes | None:
        first = tensor.end - min(tensor.size, END_SIZE)
        return self.content.sample(tensor.layout.file, first, tensor.end, self.call)


def _wants(tensors: Iterable[Tensor]) -> list[Want]:
    spans: dict[Layout, list[tuple[int, int]]] = {}
    for tensor in tensors:
        spans.setdefault(tensor.layout, []).append((tensor.offset, tensor.end))
    return [Want(layout, Spans(own)) for layout, own in spans.items()]


def _lies_in(tensor: Tensor, window: Window) -> bool:
    return tensor.layout is window.layout and window.spans.covers(tensor.offset, tensor.end)


def _arrived(tensor: Tensor, window: Window) -> FetchedTensor:
    start, end, readable = tensor.offset, tensor.end, window.data
    window.wait_for(start, end)
    if readable.is_local:  # its owner may cut it short under a mapping
        data = readable.read(start, end)
    else:
        view, base = readable.view(start, end)
        data = view[start - base : end - base]
    return FetchedTensor(tensor, data, readable.level(start, end))
