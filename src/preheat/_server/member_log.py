"""What a server knows of the other members, and a line of the log for each change in that."""

from typing import Literal, NamedTuple

from preheat._server.core import ServerCore
from preheat._server.log import INFO, WARNING, log

State = Literal["up", "down"]
STATES: tuple[State, ...] = ("up", "down")


class MemberState(NamedTuple):
    """Another member, as this one last found it."""

    name: str
    state: State
    why: str = ""


def member_states(core: ServerCore) -> dict[str, MemberState]:
    """By address. It asks no one and does not block, so a listed one shows once it was needed."""
    fleet, found = core.peers.fleet, dict[str, MemberState]()
    heard = {it.url: it.announcement for it in fleet.roster.members()} if fleet.roster else {}
    for url, announcement in heard.items():
        if announcement.id != core.id:
            found[url.partition("://")[2]] = MemberState(announcement.name, "up")
    for server in fleet.known():
        has_left = server.is_discovered and server.url not in heard
        if server.last_id != core.id and not has_left:
            state: State = "up" if server.id else "down"
            found[server.host] = MemberState(server.name, state, "" if server.id else server.why)
    return found


class MemberLog:
    """Logs who has joined, failed, come back or left."""

    def __init__(self) -> None:
        self.states: dict[str, MemberState] = {}
        """Replaced, never changed: any thread may read it."""

    def update(self, states: dict[str, MemberState]) -> None:
        before, self.states = self.states, states
        up = sum(it.state == "up" for it in states.values())
        for address, it in states.items():
            if address not in before or before[address].state != it.state:
                level = INFO if it.state == "up" else WARNING
                fields = {"name": it.name, "members_up": up, "reason": it.why}
                log("member", level, address=address, state=it.state, **fields)
        for address in before.keys() - states.keys():
            log("member", address=address, state="left", name=before[address].name, members_up=up)
