"""Making files in a disk store's folder, for the group that the folder was set up for."""

import contextlib
import functools
import os
import pwd
import stat
import sys
from pathlib import Path

from preheat._errors import StoreError
from preheat._system import disk


class StoreFolder:
    """A store's folder. If it was set up for a group, what is made there is open to that group.

    Otherwise the umask decides, as for any program.
    """

    def __init__(self, root: Path, *, is_default: bool = False) -> None:
        self.root, self._is_default = root, is_default

    @functools.cached_property
    def shared(self) -> os.stat_result | None:
        """The folder's status, if it was set up for a group.

        A folder like /tmp was not, and nor was one that a lax umask alone left open.
        """
        with contextlib.suppress(OSError):
            status = self.root.stat()
            if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH | stat.S_ISVTX) != stat.S_IWGRP:
                return None
            parent = (self.root / "..").stat()
            if status.st_mode & stat.S_ISGID:
                is_inherited = parent.st_mode & stat.S_ISGID and parent.st_gid == status.st_gid
                return None if self._is_default and is_inherited else status
            if not self._is_default and status.st_gid not in _usual_groups(status.st_uid, parent):
                return status
        return None

    def share(self, path: Path) -> None:
        """Open a file or a folder that was just made to the group, and to no one else."""
        if (root := self.shared) is None:
            return
        with contextlib.suppress(OSError):  # not in the group, or a disk with no permissions
            status = path.lstat()
            mode = status.st_mode & root.st_mode & 0o007 | root.st_mode & 0o070 | 0o700
            if stat.S_ISDIR(status.st_mode):
                mode |= root.st_mode & stat.S_ISGID
            elif stat.S_ISLNK(status.st_mode) or status.st_nlink > 1:
                return  # a new name for an old file
            elif status.st_mode & stat.S_IWUSR:
                mode &= 0o666
            elif status.st_size and not status.st_mode & stat.S_IRGRP:
                return  # a read-only copy of an old file that is private
            else:
                mode &= 0o444
            os.chown(path, -1, root.st_gid)
            path.chmod(mode)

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

    def write(self, path: Path, data: bytes, *, replace: bool = True, sync: bool = False) -> bool:
        """Give `data` this name in one step. False if it is taken, and not to be replaced.

        With `sync`, a power cut leaves the name with the old data or the new, and not with none.
        """
        temporary = disk.temporary_name(path)
        try:
            temporary.write_bytes(data)
            self.share(temporary)
            if sync:
                disk.sync_path(temporary)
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
        """Raise for a path that may not be read, unless the account just has no home folder."""
        if not self._is_default or (self.root in path.parents and os.path.exists(self.root)):
            raise self.forbidden("read", path) from None

    def forbidden(self, verb: str, path: object) -> StoreError:
        return StoreError(
            f"This account may not {verb} {path}, which is another's.\nSet PREHEAT_CACHE to a "
            "folder of your own, or to one with a group of both accounts and the mode 2770. If "
            f"{self.root} holds only the cache, its owner can share all of it by running there: "
            "chgrp -R GROUP . && chmod -R g=u . && chmod 2770 ."
        )


def _usual_groups(uid: int, parent: os.stat_result) -> set[int]:
    """The groups that a new folder of this account's may have, though no one chose them."""
    inherited = {parent.st_gid} if sys.platform == "darwin" else set()
    try:
        return {pwd.getpwuid(uid).pw_gid, *inherited}
    except KeyError:  # as in many containers
        return {uid, os.getegid(), *inherited}
