"""Announcing and hearing on the LAN, by multicast DNS. It is imported only when that is needed."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import zeroconf
from zeroconf import (  # type: ignore[attr-defined]  # its `__all__` leaves out the records
    DNSOutgoing,
    DNSQuestion,
    DNSText,
    RecordUpdate,
    ServiceInfo,
    Zeroconf,
)

SERVICE = "_preheat._tcp.local."
FAILURES = (OSError, zeroconf.Error)

Hear = Callable[[Mapping[str, str], float], object]
"""Takes an announcement's fields, and the seconds for which it holds: 0 for a goodbye."""

_PTR = 12
_ANSWER_ME = 0x8001  # class IN, with the bit that asks for an answer at once, by unicast
_LULL = 0.04  # members answer together, so after this much silence they all have


def fields_of(text: bytes) -> dict[str, str]:
    """A TXT record's entries."""
    entries = ServiceInfo(SERVICE, f"any.{SERVICE}", properties=text).decoded_properties
    return {name: value or "" for name, value in entries.items()}


class _TextListener(zeroconf.RecordUpdateListener):
    """Passes on each TXT record of the service."""

    def __init__(self, hear: Hear) -> None:
        self._hear = hear

    def async_update_records(self, zc: Zeroconf, now: float, records: list[RecordUpdate]) -> None:
        for record in (update.new for update in records):
            if isinstance(record, DNSText) and record.key.endswith(f".{SERVICE}"):
                self._hear(fields_of(record.text), record.get_remaining_ttl(now))


def _open(addresses: Sequence[str], hear: Hear, *, unicast: bool) -> Zeroconf:
    link = Zeroconf(list(addresses), unicast=unicast, use_asyncio=False)
    link.add_listener(_TextListener(hear), None)
    return link


def ask(addresses: Sequence[str], hear: Hear, seconds: float, *, patient: bool = False) -> None:
    """Ask who is there, from these addresses. `hear` returns whether it was an answer.

    It returns once the answers have stopped, unless `patient`, and leaves no thread or socket.
    """
    answered = threading.Event()

    def note(fields: Mapping[str, str], lasts: float) -> None:
        if hear(fields, lasts):
            answered.set()

    question = DNSOutgoing(0)
    question.add_question(DNSQuestion(SERVICE, _PTR, _ANSWER_ME))
    with _open(addresses, note, unicast=True) as link:
        deadline = time.monotonic() + seconds
        for _ in range(2):  # a packet may be lost
            link.send(question)
            if patient:
                time.sleep(seconds / 2)
            elif answered.wait(seconds / 2):
                break
        while answered.is_set() and time.monotonic() < deadline:
            answered.clear()
            time.sleep(_LULL)


class Beacon:
    """Hears all announcements, and makes one, until it is closed."""

    def __init__(
        self, addresses: Sequence[str], port: int, fields: Mapping[str, str], hear: Hear
    ) -> None:
        label = f"preheat-{os.urandom(8).hex()}"  # no other has it, so none is asked if it has
        self._info = ServiceInfo(
            SERVICE,
            f"{label}.{SERVICE}",
            port=port,
            properties=dict(fields),
            server=f"{label}.local.",
            parsed_addresses=list(addresses),
        )
        self._link = _open(addresses, hear, unicast=False)
        self._is_registered = False

    def announce(self, lasts: int) -> None:
        """Say that it is here for the next `lasts` seconds. The first call takes half a second."""
        with contextlib.suppress(*FAILURES):
            if self._is_registered:
                self._link.send(self._link.generate_service_broadcast(self._info, lasts))
            else:
                self._is_registered = True
                self._link.register_service(self._info, lasts, cooperating_responders=True)

    def close(self) -> None:
        """It says goodbye."""
        with contextlib.suppress(*FAILURES):
            self._link.close()
