"""The disk store's small records: one file a key, replaced by rename."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from preheat._system import disk


class DiskRecords:
    """A `Store` in a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def get(self, key: str) -> bytes | None:
        try:
            with open(f"{self.root}/{key}", "rb", buffering=0) as file:
                return file.readall()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except OSError as error:
            raise disk.explain(error, self.root) from error

    def put(self, key: str, data: bytes) -> None:
        path = self.root / key
        with disk.explained(self.root):
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.replace(path, data)

    def delete(self, key: str) -> None:
        with disk.explained(self.root):
            (self.root / key).unlink(missing_ok=True)

    def list(self, prefix: str) -> Iterator[str]:
        for folder, _, names in os.walk(self.root / prefix.rpartition("/")[0]):
            inside = Path(folder).relative_to(self.root)
            keys = ((inside / name).as_posix() for name in names if not name.startswith("."))
            yield from (key for key in keys if key.startswith(prefix))

    def sync(self, key: str) -> None:
        """Make a record survive a power cut."""
        with disk.explained(self.root), contextlib.suppress(FileNotFoundError):
            disk.sync_path(self.root / key)
            disk.sync_path((self.root / key).parent)
