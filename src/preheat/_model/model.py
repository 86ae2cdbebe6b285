"""The public face of an opened snapshot."""

import contextlib
import itertools
import sys
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from preheat._errors import UsageError
from preheat._frameworks import Target
from preheat._frameworks.base import handed_shape
from preheat._manifest import TensorInfo
from preheat._model import reading
from preheat._model.checkpoint import Checkpoint
from preheat._model.held_lease import HeldLease, close_when_dropped
from preheat._model.picked import Picked
from preheat._model.slices import load_slices
from preheat._model.use import Observer, Use
from preheat._selection import Layers, Names, Selection, Stage
from preheat._spans import Spans
from preheat._transfer import CallContext, ProgressOption, Want, spans_by_key, spans_of, watched

T = TypeVar("T")


class Stream(Generic[T]):
    """A generator whose transfer stops when it is closed or dropped."""

    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items = items
        self._dropped = close_when_dropped(self, items)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return next(self._items)
        except BaseException:
            if self._items.gi_frame is None:  # type: ignore[attr-defined]
                self._dropped.detach()
            raise

    def close(self) -> None:
        """Stop fetching. What has arrived stays cached."""
        self._items.close()
        self._dropped.detach()


class Model:
    """A model's tensors, fetched as they are asked for. `preheat.open` and `follow` give them.

    It stays on the version that it was opened at. Any thread may use it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: str,
        target: Target,
        observer: Observer,
        selection: Selection | None = None,
    ) -> None:
        """`selection` is for the calls that are given none."""
        self._selection = selection
        self._in_use: HeldLease | None = None
        self._checkpoint, self._source = checkpoint, source
        self._target, self._observer = target, observer
        self._counted = False
        self._everything: dict[str, Spans] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<preheat.Model {self._source}>"

    def close(self) -> None:
        """Let go of open files. Tensors that were handed out stay valid."""
        self._checkpoint.content.close()
        if self._in_use is not None:
            self._in_use.close()

    @property
    def source(self) -> str:
        """The source, pinned to this version. Give it to every stage of one job."""
        return self._source

    @property
    def layers(self) -> list[int]:
        """The numbers of the main stack's layers."""
        return self._checkpoint.layers(CallContext())

    def folder(self, *, progress: ProgressOption = None) -> Path:
        """The folder that `pull` gives. That of a followed version is removed with the version."""
        with watched(progress, self._source) as call:
            return self._observer.pull(call)

    def keys(self) -> list[str]:
        """Every tensor's name, sorted."""
        return sorted(self._checkpoint.weight_map(CallContext()))

    def offset_keys(self) -> list[str]:
        """Every tensor's name, in the order of the files."""
        picked = self._checkpoint.pick(Selection(), CallContext())
        return [info.name for _, info in picked.located()]

    def metadata(self) -> dict[str, Any] | None:
        """The first weights file's metadata."""
        shards = self._checkpoint.shards
        for layout in shards.layouts(shards.paths[:1], CallContext()).values():
            if layout.header is not None and layout.header.metadata is not None:
                return dict(layout.header.metadata)
        return None

    def info(self, name: str) -> TensorInfo:
        """A tensor's dtype, shape and size, from its header alone."""
        return self._checkpoint.find(name, CallContext())[1]

    def get_tensor(self, name: str) -> Any:
        checkpoint = self._checkpoint

        def get() -> Any:
            layout, info = checkpoint.find(name, call)
            wants = [Want.of(layout, [info])]
            return reading.load(checkpoint, wants, self._target, call, spare=self._spare())[name]

        with self._small_call() as call:
            return checkpoint.restarting(get, call)

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor, by name."""
        return self.load()

    def get_slice(self, name: str) -> "TensorSlice":
        """Index the result to fetch a part of the tensor."""
        return TensorSlice(self, self.info(name))

    def load_slices(
        self, indexes: Mapping[str, Any], *, progress: ProgressOption = None
    ) -> dict[str, Any]:
        """`get_slice(name)[index]` for each name and index, as one parallel fetch."""
        if not isinstance(indexes, Mapping):
            raise UsageError("Give a dict of indexes by tensor name: {'w': slice(0, 128)}.")
        checkpoint, target = self._checkpoint, self._target
        with self._small_call(progress) as call:
            return checkpoint.restarting(
                lambda: load_slices(checkpoint, indexes, target, call, self._spare()), call
            )

    def load(
        self,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        verify: bool = False,
        progress: ProgressOption = None,
    ) -> dict[str, Any]:
        """The selected tensors, by name. See `preheat.load`."""
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        with watched(progress, self._source) as call:
            return self._load(self._or_own(selection), verify, call)

    def load_into(
        self,
        module: Any,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        strict: bool = True,
        verify: bool = False,
        progress: ProgressOption = None,
    ) -> list[str]:
        """Update a torch module's parameters and buffers in place. Returns the names that changed.

        Hashes, names, shapes and dtypes are checked first, so a failure leaves the module as it
        was. Unless it is `strict`, tensors that only one side has are passed over.
        """
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        on_host = Model(self._checkpoint, self._source, Target("torch"), self._observer)
        from preheat._frameworks import torch_modules

        torch_modules.require_module(module)
        with watched(progress, self._source) as call:
            tensors = on_host._load(self._or_own(selection), verify, call)
        return torch_modules.load_into(module, tensors, self._source, strict=strict)

    def stream(
        self,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        verify: bool = False,
        progress: ProgressOption = None,
    ) -> Iterator[tuple[str, Any]]:
        """`(name, tensor)` in layer order, while the rest arrives. See `preheat.stream`."""
        selection = Selection.of(
            layers=layers, stage=stage, names=names, stack=stack, by_layer=True
        )

        def items() -> Generator[tuple[str, Any], None, None]:
            with watched(progress, self._source) as call:
                yield from self._stream(self._or_own(selection), verify, call)

        return Stream(items())

    def _or_own(self, selection: Selection) -> Selection:
        return (self._selection or selection) if selection == Selection() else selection

    def _load(self, selection: Selection, verify: bool, call: CallContext) -> dict[str, Any]:
        checkpoint, spare = self._checkpoint, dict[str, Spans]()

        def load() -> dict[str, Any]:
            picked = checkpoint.pick(selection, call)
            wants = reading.wants_of(picked)
            spare.update(spans_by_key(wants))
            tensors = reading.load(
                checkpoint, wants, self._target, call, verify=verify, spare=spare
            )
            self._observer.used(Use(picked.layers, call.progress))
            tensors = tensors if picked.names is None else {n: tensors[n] for n in picked.names}
            return dict(picked.named(tensors.items())) if picked.ties else tensors

        try:
            return checkpoint.restarting(load, call)
        finally:
            self._observer.settle(spare)

    def _stream(
        self, selection: Selection, verify: bool, call: CallContext
    ) -> Iterator[tuple[str, Any]]:
        """Returns once the first tensor is there: until then, it can start again unseen."""
        checkpoint = self._checkpoint

        def items(picked: Picked) -> Iterator[tuple[str, Any]]:
            began = False
            try:
                arriving = reading.stream(checkpoint, picked, self._target, call, verify=verify)
                for item in picked.named(arriving):
                    began = True
                    yield item
            finally:
                if not sys.is_finalizing():  # by then, no file can be opened
                    if began:
                        self._observer.used(Use(picked.layers, call.progress))
                    self._observer.settle(spans_by_key(reading.wants_of(picked)))

        def begin() -> Iterator[tuple[str, Any]]:
            rest = items(checkpoint.pick(selection, call, ordered=True))
            return reading.rest_of_stream(checkpoint, list(itertools.islice(rest, 1)), rest)

        return checkpoint.restarting(begin, call)

    def _spare(self) -> dict[str, Spans]:
        """What small calls must not evict: all of the model, or no loop over it would ever hit."""
        if self._everything is None:
            content, paths = self._checkpoint.content, self._checkpoint.shards.paths
            files = [content.files[path] for path in paths] if content.budget else []
            self._everything = spans_of(files)
        return self._everything

    @contextlib.contextmanager
    def _small_call(self, progress: ProgressOption = None) -> Iterator[CallContext]:
        """All of one model's small calls count as one request."""
        with watched(progress, self._source) as call:
            try:
                yield call
                if not self._counted:
                    self._counted = True
                    self._observer.used(Use(None, call.progress))
            finally:
                if call.progress.fetched:
                    self._observer.settle(self._spare())


class TensorSlice:
    """One tensor, not yet fetched. Indexing it fetches the blocks that hold that part."""

    def __init__(self, model: Model, info: TensorInfo) -> None:
        self._model, self._info = model, info

    def get_shape(self) -> list[int]:
        return list(handed_shape(self._info))

    def get_dtype(self) -> str:
        return self._info.dtype

    def __getitem__(self, index: Any) -> Any:
        return self._model.load_slices({self._info.name: index})[self._info.name]
