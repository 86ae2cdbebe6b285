"""New weights into a torch module, in place.

Whether a tensor has changed is read from its bits as they are now. torch's version counter misses
writes through `.data` and fused kernels, so nothing is remembered from one call to the next.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from preheat._errors import FormatError, FrameworkError, UsageError
from preheat._frameworks.base import first_sentence
from preheat._frameworks.torch_names import NewValue, TensorNames
from preheat._selection.stacks import listed
from preheat._units import shown

_STEP = 32 << 20  # bytes compared or written at once, which is all the scratch memory it takes
_CONVERTIBLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Update(NamedTuple):
    """One of a module's tensors, under all the names that are tied to it, and its new value."""

    names: list[str]
    tensor: Any
    value: NewValue


def require_module(module: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"Cannot load into a {type(module).__name__}. Give a torch.nn.Module.")


def load_into(module: Any, tensors: Mapping[str, Any], source: str, *, strict: bool) -> list[str]:
    """Returns the names of what changed. Nothing is written until all has been checked."""
    what = f"{source} does not fit this {type(module).__name__}"
    try:
        with torch.no_grad():
            updates = _match(module, tensors, what, strict=strict)
            changed = [update for update in updates if _differs(update, what)]
    except (RuntimeError, TypeError) as error:
        raise FrameworkError(f"{what}, which is as it was: {first_sentence(error)}") from error
    _write_all(changed)
    return [name for update in changed for name in update.names]


def _match(module: Any, tensors: Mapping[str, Any], what: str, *, strict: bool) -> list[_Update]:
    names = TensorNames(module)
    values = names.translate(tensors)
    own = {_memory_of(it) for it in (*module.parameters(), *module.buffers())}
    ties: dict[Hashable, list[str]] = {}
    for name, tensor in names.state.items():
        if not tensor.is_meta:
            ties.setdefault(_memory_of(tensor), []).append(name)

    updates, lacking = [], list[str]()
    for memory, tied in ties.items():
        if not (given := [name for name in tied if name in values]):
            lacking += [name for name in tied[:1] if not names.may_lack(name)]
            continue
        tensor, value = names.state[tied[0]], values[given[0]]
        if memory not in own or not _is_writable(tensor):
            raise UsageError(
                f"{what}: {shown(tied[0])} is packed, sparse, expanded or a copy that state_dict() "
                "makes, and cannot be written in place. Build the module anew from the source."
            )
        for other in given[1:]:
            if values[other] is not value and not _has_same_bits(values[other](), value()):
                raise FormatError(
                    f"{what}: the module ties {shown(given[0])} to {shown(other)}, and the source "
                    "has different values for them. Build the module without that tie."
                )
        updates.append(_Update(tied, tensor, value))

    placed = {values[name] for update in updates for name in update.names if name in values}
    left = [name for name, value in values.items() if value not in placed]
    if on_meta := [name for name in left if name in names.state]:
        raise UsageError(
            f"{what}: {listed(on_meta, 3)} would go to the meta device, which holds nothing. Give "
            "the module memory with to_empty(), or select just the stage that it holds. Offloaded "
            "weights cannot be updated."
        )
    left = [name for name in left if not names.may_skip(name)]
    if not updates or (strict and (lacking or left)):
        problems = [f"it gives no {listed(lacking, 3)}"] if lacking else []
        problems += [f"the module has no {listed(left, 3)}"] if left else []
        advice = ", or pass strict=False to update only what both have" if updates else ""
        raise FormatError(
            f"{what}: {', and '.join(problems) or 'they have no tensor in common'}. Check the "
            f"source and the selection{advice}."
        )
    return updates


def _is_sharded(tensor: Any) -> bool:
    """A DTensor, as FSDP and tensor parallelism make. Importing that class takes a second."""
    return hasattr(tensor, "device_mesh")


def _local(tensor: Any) -> Any:
    return (tensor.to_local() if _is_sharded(tensor) else tensor).detach()


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and tensor.layout == torch.strided and not tensor.is_quantized


def _is_writable(tensor: Any) -> bool:
    if not _is_dense(local := _local(tensor)):
        return False
    axes = zip(local.shape, local.stride(), strict=True)
    return not local.numel() or all(stride or size == 1 for size, stride in axes)


def _memory_of(tensor: Any) -> Hashable:
    """The same for tensors that are tied, whether or not they are one object."""
    local = _local(tensor)
    if not (_is_dense(local) and local.data_ptr()):
        return id(tensor)
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()


def _differs(update: _Update, what: str) -> bool:
    tensor, value, name = update.tensor, update.value(), shown(update.names[0])
    if tensor.shape != value.shape:
        raise FormatError(
            f"{what}: {name} has the shape {list(value.shape)} in the source and "
            f"{list(tensor.shape)} in the module. Build the module from the source's config."
        )
    if tensor.dtype != value.dtype and not {tensor.dtype, value.dtype} <= _CONVERTIBLE:
        raise FormatError(
            f"{what}: {name} is {value.dtype} in the source and {tensor.dtype} in the module. Only "
            "floats of 16 bits or more are converted. Quantise both in the same way, or neither."
        )
    return not all(
        _has_same_bits(part, new.to(part.dtype).to(part.device))
        for part, new in _parts(tensor, value)
    )


def _parts(tensor: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """Views of a module's tensor, each with the same rows of its new value."""
    if _is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        # Each rank cuts its own part from its own copy, so none waits for another.
        mesh, placements = tensor.device_mesh, tensor.placements
        value = distribute_tensor(value, mesh, placements, src_data_rank=None).to_local()
    tensor = _local(tensor)
    if tensor.nbytes <= _STEP:
        yield tensor, value
    else:
        rows = math.ceil(len(tensor) * _STEP / tensor.nbytes)
        yield from zip(tensor.split(rows), value.split(rows), strict=True)


def _has_same_bits(one: Any, other: Any) -> bool:
    """As numbers, a NaN would differ from itself, and -0.0 would not differ from 0.0."""
    if (one.dtype, one.shape) != (other.dtype, other.shape) or not one.numel():
        return bool((one.dtype, one.shape) == (other.dtype, other.shape))
    flat = [it.contiguous().view(-1) for it in (one, other)]
    sizes = [it.storage_offset() * it.element_size() for it in flat]
    word = _WORDS[math.gcd(8, one.nbytes, *sizes)]
    return torch.equal(*(it.as_strided(it.shape, (1,)).view(word) for it in flat))


def _write_all(updates: list[_Update]) -> None:
    """Ctrl-C waits for the end: a module is never left with some of each version."""
    done, interrupt = 0, None
    while done < len(updates):
        try:
            _write(updates[done])
            done += 1
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


def _write(update: _Update) -> None:
    try:
        with torch.inference_mode(update.tensor.is_inference()), torch.no_grad():
            for part, new in _parts(update.tensor, update.value()):
                part.copy_(new.to(part.dtype))
    except RuntimeError as error:
        raise FrameworkError(
            f"The device failed while {shown(update.names[0])} was written: "
            f"{first_sentence(error)} The module has some of each version: load into it again "
            "before it is used."
        ) from error
