"""An upload's chunks, cut into the parts that a bucket takes."""

from collections.abc import Iterable, Iterator

from preheat._errors import UsageError

# Above S3's least of 5 MiB, and small enough to have three in memory at a time.
PART_SIZE = 32 << 20
# The stores' own limits: with 10,000 parts, a file may have 335 GB.
MAX_PARTS = {"s3": 10_000, "gs": 10_000, "az": 50_000}


def parts(
    chunks: Iterable[bytes | memoryview], scheme: str, what: str, failures: list[BaseException]
) -> Iterator[bytes]:
    """Copies of the chunks, cut to the part size. obstore rewords errors, so they are noted."""
    part, size, limit = bytearray(), 0, MAX_PARTS[scheme] * PART_SIZE
    try:
        for chunk in filter(len, chunks):
            rest = memoryview(chunk).cast("B")
            if (size := size + len(rest)) > limit:
                raise UsageError(
                    f"Cannot write {what}: it is past the limit of {limit:,} bytes for one upload. "
                    "Write it to a local folder, and copy that with the cloud's own tool."
                )
            while rest:
                room = PART_SIZE - len(part)
                part += rest[:room]
                rest = rest[room:]
                if len(part) == PART_SIZE:
                    yield bytes(part)
                    part.clear()
    except GeneratorExit:
        raise
    except BaseException as error:
        failures.append(error)
        raise
    if part:
        yield bytes(part)
