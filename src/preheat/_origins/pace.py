"""Whether coding bytes for a link gets them across sooner than sending them as they are."""

import functools
import ipaddress
import socket

from preheat._manifest import BLOCK_SIZE

TRIAL_SIZE = BLOCK_SIZE // 2
"""Enough of a request to try the other way with."""

_FIRST_TRIAL, _LAST_TRIAL = 16 << 20, 256 << 20  # bytes on the wire between trials
_TIMED = 512 << 10  # a shorter request times the round trip, and not the link
# Bytes a second on one connection. The codec is many times faster, so below this a gain is noise.
_QUICK = 60e6


class CodingPace:
    """Times requests both ways, and picks the faster. It begins by coding.

    The times take in the link and the processors at both ends. Any thread may use it: a race only
    moves a trial.
    """

    def __init__(self) -> None:
        self.codes = True
        """The way that has been faster."""
        self._rate = 0.0
        self._until_trial = self._interval = _FIRST_TRIAL

    def choose(self, size: int) -> bool:
        """Whether to code a request of this size. Now and then it is the other way, as a trial."""
        if self._until_trial > 0 or size < _TIMED:
            return self.codes
        self._until_trial = self._interval = min(2 * self._interval, _LAST_TRIAL)
        return not self.codes

    def record(self, codes: bool, size: int, sent: int, seconds: float) -> None:
        """A request for `size` bytes has ended, and `sent` bytes went over the wire for it."""
        self._until_trial -= sent
        if size < _TIMED:
            return
        rate = size / max(seconds, 1e-6)
        if codes == self.codes:
            self._rate += (rate - self._rate) / (4 if self._rate else 1)
            is_better = not codes and self._rate < _QUICK
        else:
            is_better = rate > self._rate and (codes or rate > _QUICK)
        if is_better:
            self.codes, self._rate = not self.codes, rate
            self._until_trial = self._interval = _FIRST_TRIAL


@functools.lru_cache(256)
def is_this_machine(host: str) -> bool:
    """Whether bytes for this host would go over loopback. Nothing is sent to find out."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            own = probe.getsockname()[0]
    except OSError:
        return False
    return own == place[0] or ipaddress.ip_address(own).is_loopback
