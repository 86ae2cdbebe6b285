"""This machine's addresses. Nothing here sends a packet."""

import contextlib
import ipaddress
import socket

_MULTICAST = "224.0.0.251"


def interfaces() -> list[ipaddress.IPv4Interface]:
    """The IPv4 addresses of the links that are up: loopback first, and then the fastest."""
    import psutil

    links = {name: link for name, link in psutil.net_if_stats().items() if link.isup}
    found = [
        (ipaddress.IPv4Interface((it.address, it.netmask or 32)), links[name].speed)
        for name, addresses in psutil.net_if_addrs().items()
        for it in addresses
        if it.family == socket.AF_INET and name in links
    ]
    found.sort(key=lambda pair: (not pair[0].is_loopback, -pair[1]))
    return [interface for interface, _ in found]


def reachable_address() -> str:
    """The address by which other machines are likeliest to reach this one, or loopback's."""
    others = (str(it.ip) for it in interfaces() if not it.is_loopback)
    return _source_for(_MULTICAST) or next(others, "127.0.0.1")


def is_own_address(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified or _source_for(address) == address


def _source_for(address: str) -> str:
    """The address that packets to `address` would come from. Empty if there is no route."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        source: str = probe.getsockname()[0]
        return "" if source == "0.0.0.0" else source
    return ""
