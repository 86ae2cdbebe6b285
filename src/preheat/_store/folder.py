"""Making files in a disk store's folder, for every account that the folder lets in."""

import contextlib
import functools
import os
import stat
from pathlib import Path

from preheat._errors import StoreError
from preheat._system import disk


class StoreFolder:
    """If other accounts may write in it, what is made there gets its group and permissions.

    Otherwise the umask decides, as for any program.
    """

    def __init__(self, root: Path, *, is_default: bool = False) -> None:
        self.root, self._is_default = root, is_default

    @functools.cached_property
    def shared(self) -> os.stat_result | None:
        """The folder's status, if other accounts may write in it."""
        with contextlib.suppress(OSError):
            if (status := self.root.stat()).st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return status
        return None

    def share(self, path: Path) -> None:
        """Give the folder's permissions to a file or a folder that is this account's."""
        if (root := self.shared) is None:
            return
        with contextlib.suppress(OSError):  # some file systems have no permissions
            status, mode = path.lstat(), root.st_mode & 0o777
            if status.st_uid != os.geteuid() or stat.S_ISLNK(status.st_mode):
                return
            try:
                os.chown(path, -1, root.st_gid)
            except OSError:  # its group is then any other accounts, to the folder
                mode = mode & 0o707 | (mode & 0o7) << 3
            if stat.S_ISDIR(status.st_mode):
                path.chmod(mode | 0o700 | root.st_mode & stat.S_ISGID)
            else:
                path.chmod((mode | 0o600) & (0o666 if status.st_mode & stat.S_IWUSR else 0o444))

    def mkdir(self, path: Path) -> None:
        """With its parents. No other account ever finds one that it may not use yet."""
        if self.shared is None:
            path.mkdir(parents=True, exist_ok=True)
        elif not path.is_dir():
            self.mkdir(path.parent)
            temporary = disk.temporary_name(path)
            temporary.mkdir()
            self.share(temporary)
            try:
                temporary.rename(path)
            except OSError:
                temporary.rmdir()
                path.stat()  # another process was quicker

    def write(self, path: Path, data: bytes, *, replace: bool = True) -> bool:
        """Give `data` this name in one step. False if it is taken, and not to be replaced."""
        temporary = disk.temporary_name(path)
        try:
            temporary.write_bytes(data)
            self.share(temporary)
            if not replace:
                try:
                    os.link(temporary, path)
                    return True
                except FileExistsError:
                    return False
                except OSError:  # no hard links here; at worst this replaces another's
                    pass
            os.replace(temporary, path)
            return True
        finally:
            temporary.unlink(missing_ok=True)

    def append(self, path: Path, data: bytes) -> int:
        """Add to a file, which is made if need be. Returns its length."""
        if not path.exists():
            self.mkdir(path.parent)
            self.write(path, b"", replace=False)
        # Not O_CREAT, which Linux refuses on another account's file in a sticky folder.
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.write(data)
            file.flush()
            return os.fstat(file.fileno()).st_size

    def refuse_reading(self, path: Path) -> None:
        """Raise, unless this is only a home that the account lacks, as in many containers."""
        if not self._is_default or (self.root in path.parents and os.path.exists(self.root)):
            raise self.forbidden("read", path) from None

    def forbidden(self, verb: str, path: object) -> StoreError:
        return StoreError(
            f"This account may not {verb} {path}, which is another's.\nTo share the cache, give "
            f"{self.root} a group of both accounts and the mode 2770, and have its owner run "
            "`preheat prune` there. Or set PREHEAT_CACHE to a folder of your own."
        )
