"""A name that transformers opens by itself, for a model that Preheat has loaded."""

import contextlib
import sys
from typing import Any

from preheat._cache import OpenedModel, filling
from preheat._errors import ChangedError, Error
from preheat._formats.pulling import FileFilter
from preheat._manifest import File
from preheat._system.threads import spawn
from preheat._transfer import CallContext, Priority, new_call
from preheat.integrations._loading import PinnedName


class StockName:
    """The hub's name or a folder. Where there can be neither, it is the pinned source.

    PEFT, trainers and pipelines hand `name_or_path` to transformers, to get the config, the
    tokenizer or the whole model again. So it may never lead to another version or variant.
    """

    def __init__(self, opened: OpenedModel, call: CallContext, trusted: bool) -> None:
        self._opened = opened
        self._small: list[File] = []
        self._text = str(opened.source)
        asked = opened.asked
        is_whole = not (asked.path or asked.variant or opened.choice.folder)
        if asked.scheme == "hf" and is_whole and asked.revision in ("", "main"):
            self._text = asked.repo
        elif opened.is_local:
            self._text = asked.base if is_whole else self._text
        elif opened.is_on_disk:
            try:
                small = filling.small_files(opened, call, FileFilter())
                small = [file for file in small if trusted or not file.path.endswith(".py")]
                self._text = str(filling.pull_files(opened, small, call.aside(), ahead=True))
                self._small = small
            except ChangedError:
                raise
            except Error:  # a cache that is full, read-only or offline still gives the model
                call.check()

    def give_to(self, model: Any) -> None:
        model.preheat_source = str(self._opened.source)
        model.config.name_or_path = self._text
        model.name_or_path = name = PinnedName(self._text)
        name.source = self._opened.source
        if self._small:  # the folder gets its weights once the disk has them
            thread = spawn(self._link, "folder", daemon=False)
            if "peft" in sys.modules:  # an adapter's base may be asked for at once
                thread.join()

    def _link(self) -> None:
        opened, call = self._opened, new_call(False, "", Priority.BACKGROUND)
        # A program that has ended can start no more threads, from Python 3.12 on.
        with opened, contextlib.suppress(Error, RuntimeError):
            paths = (*opened.checkpoint(call).shards.paths, opened.choice.index)
            weights = [opened.content.files[path] for path in paths if path]
            filling.pull_files(opened, [*self._small, *weights], call, ahead=True)
