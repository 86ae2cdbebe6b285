"""Showing progress: a bar on a terminal or in a notebook, or plain lines for a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from preheat._errors import UsageError
from preheat._system.forks import delays_forks
from preheat._transfer.call import CallContext, Priority, Progress
from preheat._units import format_size, printable, shown

ProgressOption = bool | Callable[[Progress], object] | None

_QUIET_SECONDS = 1.0  # a call that is over sooner shows nothing
_LINE_EVERY = 5.0


def new_call(
    progress: ProgressOption, label: str, priority: Priority = Priority.FOREGROUND
) -> CallContext:
    """The context of a call that takes `progress=`. Its owner has to `end` it."""
    if callable(progress):
        return CallContext(progress, priority)
    if progress not in (None, True, False):
        raise UsageError(f"Cannot use progress {shown(progress)}. Give None, False or a function.")
    return CallContext(None if progress is False else _Bar(label, plain=bool(progress)), priority)


@contextlib.contextmanager
def watched(progress: ProgressOption, label: str) -> Iterator[CallContext]:
    """The context of a call that the caller waits for. Leaving stops whatever still runs."""
    call = new_call(progress, label)
    try:
        yield call
    finally:
        call.cancel()
        call.end()


def _describe(progress: Progress) -> str:
    text = f"{format_size(progress.done)} of {format_size(progress.total)}"
    if progress.finished:
        return f"{text} in {progress.seconds:.1f} s"
    if progress.rate <= 0:
        return text
    minutes, seconds = divmod(round((progress.total - progress.done) / progress.rate), 60)
    return f"{text}, {format_size(progress.rate)}/s, {minutes}:{seconds:02} left"


class _Bar:
    """Where there is nothing to draw on, it prints lines if `plain`, and else stays silent."""

    def __init__(self, label: str, *, plain: bool) -> None:
        self._label, self._plain = label, plain
        self._bar: Any = None
        self._printed: float | None = None

    @delays_forks
    def __call__(self, progress: Progress) -> None:
        if self._bar is None and self._printed is None:
            is_quick = progress.seconds < _QUIET_SECONDS or progress.finished
            if is_quick or progress.done >= progress.total or not progress.fetched:
                return
            if _can_draw():
                self._bar = self._new_bar()
        if self._bar is not None:
            update = {"completed": progress.done, "total": progress.total}
            self._bar.update(self._bar.task_ids[0], **update, text=_describe(progress))
            if progress.finished:
                self._bar.stop()
            else:
                self._bar.refresh()
        elif self._plain and (
            self._printed is None
            or progress.finished
            or progress.seconds - self._printed >= _LINE_EVERY
        ):
            self._printed = progress.seconds
            print(f"{printable(self._label)}: {_describe(progress)}", file=sys.stderr, flush=True)

    def _new_bar(self) -> Any:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        name = Column(max_width=32, no_wrap=True, overflow="ellipsis")
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False, table_column=name),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[text]}", table_column=Column(no_wrap=True)),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,
        )
        label = self._label.partition("@")[0].rstrip("/").rpartition("/")[2]
        bar.add_task(printable(label), text="")
        bar.start()
        return bar


def _can_draw() -> bool:
    is_notebook = "ipykernel" in sys.modules
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())
