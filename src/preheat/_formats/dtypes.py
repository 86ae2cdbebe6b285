"""Element types, by their safetensors names."""

_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
BITS = {name: bits for bits, names in _BY_BITS.items() for name in names.split()}


def dtype_bits(dtype: str) -> int | None:
    """The bits in one element, or None for a quantised or unknown type."""
    return BITS.get(dtype)
