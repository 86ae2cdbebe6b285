"""FNV-1a 64, by which llama.cpp names a tensor in a worker's cache."""

from preheat._errors import Error


def fnv1a64(data: bytes | bytearray | memoryview) -> str:
    """Sixteen hex digits. It takes one buffer, does not copy it, and lets other threads run."""
    try:
        # The package's own functions take only `bytes`, which would cost a copy of each tensor.
        from fnv_c.ext._fnv import ffi, lib  # type: ignore[import-untyped]
    except ImportError:
        raise Error(
            "Working out llama.cpp's names for tensors needs the fnv-c package. "
            "Install Preheat with its `llama` extra, or run `pip install fnv-c`."
        ) from None
    with ffi.from_buffer(data) as buffer:
        return f"{lib.fnv1a_64(buffer, len(buffer)):016x}"
