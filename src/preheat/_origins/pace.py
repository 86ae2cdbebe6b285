"""Whether coding bytes for a link gets them across sooner than sending them as they are."""

import functools
import socket

from preheat._manifest import BLOCK_SIZE
from preheat._system.network import is_own_address
from preheat._system.threads import within

TRIAL_SIZE = BLOCK_SIZE // 2
"""Enough of a request to try the other way with."""

_LOOKUP = 1.0  # seconds. A name that takes longer is not this machine's, or only a proxy knows it
_DOUBLINGS = 4  # of the interval between trials
_KEPT = 7 / 8  # of the earlier requests' weight, at each new one
_TIMED = 512 << 10  # a shorter request times the round trip, and not the link
_QUICK = 60e6  # bytes a second. The codec is several times faster, so below this a gain is noise
_STRETCH = 6  # raw requests that are timed with no coded one beside them
_BETWEEN_STRETCHES = 4 << 30  # coded bytes, after one that coding has won


class _Throughput:
    """Of the latest requests that were made one way."""

    def __init__(self) -> None:
        self._size = self._seconds = 0.0

    def add(self, size: int, seconds: float) -> None:
        self._size, self._seconds = self._size * _KEPT + size, self._seconds * _KEPT + seconds

    @property
    def rate(self) -> float:
        return self._size / max(self._seconds, 1e-6)


class CodingPace:
    """Times requests both ways, and picks the faster. It begins by coding.

    The times take in the link and the processors at both ends. Any thread may use it: a race only
    moves a trial.

    One raw request among coded ones waits for the processors that they keep busy, so it cannot
    show that a link outruns the codec. On a link that may, all go raw for a stretch.
    """

    def __init__(self, interval: int = 16 << 20) -> None:
        """The first trial of the other way comes after `interval` bytes."""
        self._until_trial = self._interval = interval
        self._trials = 0
        self._ways = {False: _Throughput(), True: _Throughput()}
        """By whether they code."""
        self._link = _Throughput()
        """Of coded requests, by the bytes that they put on it."""
        self._stretch_left, self._until_stretch = 0.0, interval

    @property
    def codes(self) -> bool:
        """Whether coding has been the faster way."""
        is_faster = self._ways[False].rate <= max(self._ways[True].rate, _QUICK)
        return is_faster and not self._stretch_left

    def is_trial(self, codes: bool) -> bool:
        """Whether a request that goes this way is to be kept to `TRIAL_SIZE`."""
        return codes != self.codes or bool(self._stretch_left)

    def choose(self, size: int) -> bool:
        """Whether to code a request of this size. Now and then it is the other way, as a trial."""
        codes = self.codes
        if self._until_trial > 0 or size < _TIMED or self._stretch_left:
            self._until_trial -= size
            return codes
        self._trials += 1
        self._until_trial = self._interval << min(self._trials, _DOUBLINGS)
        self._ways[not codes] = _Throughput()  # what it was is out of date
        return not codes

    def record_coded(self, size: int, sent: int, seconds: float) -> None:
        """A request for `size` bytes has ended. `seconds` is its share of the link's time."""
        if size < _TIMED:
            return
        self._ways[True].add(size, seconds)
        self._link.add(sent, seconds)
        self._until_stretch -= size
        if self.codes and self._until_stretch < 0 and self._link.rate > _QUICK:
            self._stretch_left, self._ways[False] = _STRETCH, _Throughput()

    def record_raw(self, size: int, seconds: float, *, beside_coded: bool = False) -> None:
        if size < _TIMED:
            return
        left = self._stretch_left
        if not (left and beside_coded):
            self._ways[False].add(size, seconds)
        if left:  # it has to end, though another pace may go on coding
            self._stretch_left = max(left - (1 / 8 if beside_coded else 1), 0)
            has_lost = self.codes and self._ways[False].rate  # none may have been timed
            self._until_stretch = _BETWEEN_STRETCHES if has_lost else self._interval


@functools.lru_cache(256)
def is_this_machine(host: str) -> bool:
    """Whether bytes for this host would go over loopback. Nothing is sent to find out."""
    try:
        found = within(_LOOKUP, lambda: socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    except OSError:
        return False
    return is_own_address(str(found[0][4][0]))
