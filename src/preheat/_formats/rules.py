"""The rules that every format's tensors must meet."""

import math
from operator import attrgetter
from typing import Annotated

import msgspec

from preheat._errors import FormatError
from preheat._manifest import MAX_FILE_SIZE, MAX_HEADER_SIZE, MAX_TENSORS, TensorInfo

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]

# Element types, by their safetensors names.
_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
BITS = {name: bits for bits, names in _BY_BITS.items() for name in names.split()}
"""The bits in one element. Quantised types are not here."""

MAX_AXES = 32  # the most that every supported numpy takes
_MAX_ELEMENTS = 1 << 56  # frameworks count an array's bytes in 63 bits, even an empty array's
_AGAIN = "Download or convert it again."


def element_width(tensor: TensorInfo) -> int:
    """The bytes in one element, or 1 where elements are packed or quantised."""
    return max(BITS.get(tensor.dtype, 8) // 8, 1)


def quote(name: str) -> str:
    """A name from a file, made safe and short enough for a message."""
    return repr(name if len(name) <= 200 else name[:200] + "...")


def damaged(path: str, cause: str) -> FormatError:
    return FormatError(f"{path} is damaged: {cause}. {_AGAIN}")


def truncated(path: str, size: int, due: int, *, at_least: bool = False) -> FormatError:
    return FormatError(
        f"{path} is truncated: it has {size:,} bytes and should have "
        f"{'at least ' if at_least else ''}{due:,}. "
        "A download or copy was probably cut short: fetch it again."
    )


def past_limit(path: str, claim: str, limit: int) -> FormatError:
    return FormatError(
        f"{path} claims {claim}, past the limit of {limit:,}. "
        f"It is probably damaged, or not what its name says. {_AGAIN}"
    )


def listed_twice(path: str, name: str) -> FormatError:
    return damaged(path, f"it lists {quote(name)} twice")


def check_file_size(path: str, size: int) -> None:
    if size > MAX_FILE_SIZE:
        raise past_limit(path, f"a size of {size:,} bytes", MAX_FILE_SIZE)


def check_header_size(path: str, size: int) -> None:
    if size > MAX_HEADER_SIZE:
        raise past_limit(path, f"a header of {size:,} bytes", MAX_HEADER_SIZE)


def check_tensor_count(path: str, count: int) -> None:
    if count > MAX_TENSORS:
        raise past_limit(path, f"{count:,} tensors", MAX_TENSORS)


def check_axes(path: str, name: str, count: int) -> None:
    if count > MAX_AXES:
        raise past_limit(path, f"{count:,} axes for tensor {quote(name)}", MAX_AXES)


def count_elements(path: str, name: str, shape: tuple[int, ...]) -> int:
    check_axes(path, name, len(shape))
    count = math.prod(shape)
    if min(shape, default=0) < 0 or (count or math.prod(filter(None, shape))) > _MAX_ELEMENTS:
        raise damaged(path, f"tensor {quote(name)} has the impossible shape {list(shape)}")
    return count


def check_size(path: str, name: str, dtype: str, shape: tuple[int, ...], size: int) -> None:
    """Check a tensor's size against its shape. An unknown dtype may have any size."""
    count = count_elements(path, name, shape)
    if size < 0:
        raise damaged(path, f"tensor {quote(name)} ends before it starts")
    bits = BITS.get(dtype)
    if bits is not None and count * bits != size * 8:
        whole, odd = divmod(count * bits, 8)
        due = "no whole number of bytes" if odd else f"{whole:,}"
        raise damaged(
            path, f"tensor {quote(name)} has {size:,} bytes, but {dtype}{list(shape)} takes {due}"
        )


def put_in_order(path: str, tensors: list[TensorInfo], start: int, *, gaps: bool) -> int:
    """Sort `tensors` into file order, check that none overlap, and return where they end."""
    # Two stable sorts put an empty tensor before its neighbour, and build no tuples.
    tensors.sort(key=attrgetter("size"))
    tensors.sort(key=attrgetter("offset"))
    end, previous = start, ""
    for tensor in tensors:
        if tensor.offset != end:
            if tensor.offset < end:
                raise damaged(path, f"tensors {quote(previous)} and {quote(tensor.name)} overlap")
            if not gaps:
                raise damaged(
                    path,
                    f"{tensor.offset - end:,} bytes before tensor {quote(tensor.name)} "
                    "belong to no tensor",
                )
        end, previous = tensor.offset + tensor.size, tensor.name
    return end
