"""What the probes find. Rates are in bytes a second, and None is what could not be measured."""

import msgspec


class RateSample(msgspec.Struct, frozen=True):
    """One short burst of reading."""

    connections: int
    rate: float
    at_least: bool = False
    """The probe ran out of bytes or of CPU before it had found the limit."""
    failed: int = 0
    """Requests that a load would have made again, as after a 429 or a 503."""


class HostProbe(msgspec.Struct, kw_only=True):
    """An origin or a server, as this machine reaches it."""

    host: str
    error: str | None = None
    latency: float | None = None
    """Seconds to a reply, on a connection that is open."""
    samples: list[RateSample] = []
    """With more connections each."""


class OriginProbe(HostProbe, kw_only=True):
    """The source's origin."""

    has_ranges: bool = True


class ServerProbe(HostProbe, kw_only=True):
    """A Preheat server."""

    held: float = 0.0
    """The part of the model that it has."""
    is_own: bool = False
    """It serves this very cache, so no link lies between."""
    is_local: bool = False
    """Its address is this machine's."""


class NetworkProbe(msgspec.Struct, kw_only=True):
    """Every way to a model's bytes."""

    origin: OriginProbe | None = None
    servers: list[ServerProbe] = []
    held: float = 0.0
    """The part of the model that the servers have between them."""
    together: RateSample | None = None
    """From several servers at once."""
    compressed: float = 1.0
    """The part of their size at which the model's bytes cross the link."""


class ProcessorProbe(msgspec.Struct, frozen=True):
    """How fast this machine takes bytes in."""

    cores: int
    rate: float
    """Copying and hashing, on all of them."""
    file_rate: float | None
    """A whole file's SHA-256, which has one core. None if no file has one."""


class DiskProbe(msgspec.Struct, kw_only=True):
    """The cache's disk, or a local source's."""

    path: str
    rate: float | None = None
    """Of writes to a cache, or of reads from a local source."""
    free: int | None = None
    error: str | None = None


class ModelSize(msgspec.Struct, frozen=True):
    """A model's weights."""

    size: int
    largest_file: int
    cached: int = 0


class Measurements(msgspec.Struct, kw_only=True):
    """All that a judgement goes by."""

    model: ModelSize | None = None
    is_local: bool = False
    max_size: int | None = None
    in_use: int = 0
    """What the cache takes of that budget."""
    network: NetworkProbe
    disk: DiskProbe
    cpu: ProcessorProbe
