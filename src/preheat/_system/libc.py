"""The C calls that Python lacks, or makes while holding the GIL."""

import ctypes
import os
from typing import Any

_library = ctypes.CDLL(None, use_errno=True)
_POINTER, _SIZE, _INT, _OFFSET = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64


def _find(name: str, result: Any, *arguments: Any) -> Any:
    """The function, or None where this system has none."""
    function = getattr(_library, name, None)
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


mmap = _find("mmap", _POINTER, _POINTER, _SIZE, _INT, _INT, _INT, _OFFSET)
munmap = _find("munmap", _INT, _POINTER, _SIZE)
madvise = _find("madvise", _INT, _POINTER, _SIZE, _INT)
fallocate = _find("fallocate", _INT, _INT, _INT, _OFFSET, _OFFSET)
sync_file_range = _find("sync_file_range", _INT, _INT, _OFFSET, _OFFSET, ctypes.c_uint)
inotify_init1 = _find("inotify_init1", _INT, _INT)
inotify_add_watch = _find("inotify_add_watch", _INT, _INT, ctypes.c_char_p, ctypes.c_uint32)
sysctlbyname = _find("sysctlbyname", _INT, ctypes.c_char_p, _POINTER, _POINTER, _POINTER, _SIZE)
