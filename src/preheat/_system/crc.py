"""The CRCs that buckets keep of their objects."""

from importlib import import_module

_MODELS = {"crc64nvme": "CRC64-NVME", "crc32c": "CRC32C", "crc32": "CRC32"}
# Both libraries do 7 GB/s. awscrt lets other threads run meanwhile, but takes 60 ms to import.
_WORTH_AWSCRT = 256 << 20


class Crc:
    """A running CRC of a file of `size` bytes, used as a hash of `hashlib` is."""

    def __init__(self, kind: str, size: int) -> None:
        if size < _WORTH_AWSCRT:
            self._extend = import_module("anycrc").Model(_MODELS[kind]).calc
        else:
            self._extend = getattr(import_module("awscrt.checksums"), kind)
        self._digits = 16 if kind == "crc64nvme" else 8
        self._value = 0

    def update(self, data: bytes | memoryview, /) -> None:
        self._value = self._extend(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:0{self._digits}x}"
