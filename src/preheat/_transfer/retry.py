"""When to ask again, and when to give up."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from preheat._errors import OriginError, TransientError, warn
from preheat._transfer.call import CallContext

T = TypeVar("T")

SILENCE = 15.0
"""Seconds without a byte that make a stall. Hubs and buckets answer in well under that."""
ATTEMPTS = 5
"""Failures in a row that end a request to an origin that has not worked yet: about 2 s."""
OUTAGE = 60.0
"""How long to keep asking an origin that was working: a router's restart."""
THROTTLING = 8.0
"""How long to keep asking one that says it is busy, as when a whole cluster starts at once."""
MISMATCHES = 3
"""Times that the same bytes may fail their hash. Chance does not strike three times."""
FIRST_DELAY, LONGEST_DELAY = 0.15, 4.0
_LONGEST_RETRY_AFTER = 330.0  # the hub counts requests in windows of five minutes
_WORTH_A_WARNING = 5.0


class Backoff:
    """The failures in a row of one request."""

    __slots__ = ("failures", "since")

    def __init__(self) -> None:
        self.failures = 0
        self.since = 0.0

    def delay(self, error: TransientError, *, patient: bool = False) -> float:
        """Seconds to wait before asking again. Raises once it is time to give up."""
        now = time.monotonic()
        if not self.failures:
            self.since = now
        self.failures += 1
        patience = OUTAGE if patient else min(THROTTLING, OUTAGE) if error.is_throttling else 0
        if self.failures >= ATTEMPTS and now - self.since >= patience:
            raise OriginError(
                f"{error}\nGave up after {self.failures} attempts. What was fetched stays cached."
            ) from None
        asked = error.retry_after or 0.0
        if asked > _LONGEST_RETRY_AFTER:
            raise OriginError(f"{error}\nIt asks for a wait of {asked:.0f} s.") from None
        if asked >= _WORTH_A_WARNING:
            warn(f"{error} Waiting {asked:.0f} s, as it asks.")
        delay = min(FIRST_DELAY * 2.0 ** min(self.failures - 1, 16), LONGEST_DELAY)
        return max(asked, delay * random.uniform(0.7, 1.0))


def retrying(request: Callable[[float], T], call: CallContext) -> T:
    """Call `request(timeout)` until it stops raising `TransientError`."""
    backoff = Backoff()
    while True:
        call.check()
        try:
            return request(SILENCE)
        except TransientError as error:
            call.sleep(backoff.delay(error))
