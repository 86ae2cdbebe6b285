"""A swarm with no sockets: each node is Preheat's own `Schedule`, and links are shared fairly.

python -m tests.support.swarm_simulation 64 1024

Time passes in steps. A note and its reply take one step, and a request at least one.
Bytes are raw, and cost no CPU. Each node knows the list of members, and learns of a death
only by asking the dead.
"""

import argparse
import itertools
import random
import statistics
from dataclasses import dataclass, field

import numpy as np

from preheat._manifest import BLOCK_SIZE
from preheat._peers import FileNote, Neighbourhood, Schedule, WantedPieces
from preheat._spans import Spans

LINK = 25e6  # bytes a second: 200 Mbit
STEP = 0.05
WAKE = 0.099  # a member looks at its schedule this often, and after each reply and each piece
KEY = "file"


def block_edges(layers=30):
    """As SmolLM2-135M is cut: 269 MB in 30 layers."""
    layer = [1152, *[1_769_472] * 3, 1152, 221_184, 663_552, 663_552, 221_184]
    sizes = [30_536, 56_623_104 * layers // 30, *layer * layers]
    starts = list(itertools.accumulate(sizes, initial=0))
    pairs = itertools.pairwise(starts)
    return [*(at for start, end in pairs for at in range(start, end, BLOCK_SIZE)), starts[-1]]


@dataclass(eq=False)
class Node:
    id: str
    rate: float = LINK
    starts: float = 0.0
    wants: list | None = None
    """Spans of the file. None is all of it."""
    dies: float = np.inf
    stalls: float = np.inf
    """From then on it answers nothing, and refuses nothing either."""
    has: Spans = field(default_factory=Spans)
    ended: float | None = None
    wakes: float = 0.0
    notes: int = 0
    requests: int = 0
    contacts: set = field(default_factory=set)
    wanted: WantedPieces | None = None

    def held(self):
        return {KEY: FileNote(tuple(self.has))}


@dataclass(eq=False)
class Transfer:
    node: Node
    source: Node | None
    left: float


class Simulation:
    def __init__(self, nodes, edges, *, origin_rate=LINK, lists=None):
        """`lists` gives, by id, the members that a node knows of, where that is not all."""
        self.nodes, self.edges = {node.id: node for node in nodes}, edges
        self.size, self.now, self.origin_bytes = edges[-1], 0.0, 0.0
        self._rates = np.array([*(node.rate for node in nodes), origin_rate])
        self._places = {node: place for place, node in enumerate([*nodes, None])}
        self._transfers, self._posted = {}, []
        members = frozenset(self.nodes)
        for node in nodes:
            node.schedule = Schedule(Neighbourhood(node.id, "model"))
            known = frozenset((lists or {}).get(node.id, members))
            node.schedule.neighbourhood.list_members(known)

    def run(self, limit=600):
        waiting = [it for it in self.nodes.values() if it.wants != []]
        while waiting := [it for it in waiting if it.ended is None and self._works(it)]:
            assert self.now < limit, f"{len(waiting)} nodes are still waiting"
            self.now += STEP
            self._move_bytes()
            self._deliver_notes()
            for node in waiting:
                if max(node.starts, node.wakes) <= self.now:
                    node.wakes = self.now + WAKE
                    self._step(node)
        return self

    def _works(self, node):
        return self.now < min(node.dies, node.stalls)

    def _step(self, node):
        schedule = node.schedule
        if node.wanted is None:
            node.wanted = WantedPieces(
                KEY, self.edges, Spans(node.wants or [(0, self.size)]) - node.has
            )
            schedule.add(node.wanted, self.now)
        steps = schedule.step(self.now)
        for assignment in steps.stop:
            self._transfers.pop(assignment, None)
        for assignment in steps.begin:
            source = assignment.source and self.nodes[assignment.source.id]
            self._transfers[assignment] = Transfer(node, source, assignment.size)
            node.requests += 1
        for neighbour in steps.tell:
            self._posted.append((node, neighbour, schedule.note(node.held(), neighbour)))
        if not node.wanted.missing:
            schedule.remove(node.wanted)
            node.ended = self.now

    def _deliver_notes(self):
        posted, self._posted = self._posted, []
        for node, neighbour, note in posted:
            other, reply = self.nodes[neighbour.id], None
            if other.stalls <= self.now:
                continue
            for one, two in ((node, other), (other, node)):
                one.notes += 1
                one.contacts.add(two.id)
            if self._works(other):
                other.schedule.hear(note, self.now)
                reply = other.schedule.note(other.held(), note)
            node.schedule.answered(neighbour, reply, self.now)
            node.wakes = 0

    def _move_bytes(self):
        for assignment, it in list(self._transfers.items()):
            is_refused = it.source.dies <= self.now if it.source else not self._rates[-1]
            if not self._works(it.node):
                del self._transfers[assignment]
            elif is_refused and self._transfers.pop(assignment, None):
                stopped = it.node.schedule.failed(assignment)
                assert stopped is not None, f"node {it.node.id} has no way to its pieces"
                for other in stopped:
                    self._transfers.pop(other, None)
        moving = [(a, it) for a, it in self._transfers.items() if self._works(it.source or it.node)]
        if not moving:
            return
        ends = [[self._places[it.source], self._places[it.node]] for _, it in moving]
        needs = np.array([it.left for _, it in moving])
        shares = _fair(*np.array(ends).T, self._rates * STEP, needs)
        for (assignment, it), share in zip(moving, shares.tolist(), strict=True):
            it.left -= share
            self.origin_bytes += share * (it.source is None)
            if it.left < 1:
                assert it.source is None or it.source.has.covers(*assignment.span)
                del self._transfers[assignment]
                it.node.has.add(*assignment.span)
                it.node.wakes = 0
                assignment.wanted.missing &= ~assignment.pieces


def _fair(senders, receivers, room, needs):
    """Bytes for each transfer: links are split evenly, and what one cannot use goes to others."""
    got, up, down = np.zeros(len(needs)), room.copy(), room.copy()
    for _ in range(6):
        wants = (needs - got >= 1) & (up[senders] > 1) & (down[receivers] > 1)
        if not wants.any():
            break
        out, into = (np.bincount(it, wants, len(room)).clip(1) for it in (senders, receivers))
        more = (
            np.minimum((up / out)[senders], (down / into)[receivers]).clip(0, needs - got) * wants
        )
        got += more
        up -= np.bincount(senders, more, len(room))
        down -= np.bincount(receivers, more, len(room))
    return got


def fleet(count, *, seed=0, rough=False):
    """Nodes that start within two seconds. Of a `rough` fleet, a fifth have half the link, a fifth
    twice and 3% a tenth; 5% die and 2% stall on the way, and 5% start up to ten seconds late."""
    chance = random.Random(seed)
    nodes = [
        Node(f"{chance.getrandbits(64):016x}", starts=chance.uniform(0, 2)) for _ in range(count)
    ]
    for node in nodes if rough else ():
        node.rate *= chance.choices([0.1, 0.5, 1, 2], [3, 20, 57, 20])[0]
        fate = chance.choices(["dies", "stalls", "starts", ""], [5, 2, 5, 88])[0]
        if fate:
            setattr(node, fate, chance.uniform(2, 10))
    return nodes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("counts", nargs="+", type=int, metavar="NODES")
    parser.add_argument("--links", choices=("equal", "unequal"), help="default: both")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| nodes | links | time, median and most | origin bytes | neighbours | messages |")
    print("| --- | --- | --- | --- | --- | --- |")
    kinds = [arguments.links == "unequal"] if arguments.links else [False, True]
    for count, rough in itertools.product(arguments.counts, kinds):
        nodes = fleet(count, seed=arguments.seed, rough=rough)
        done = Simulation(nodes, block_edges()).run()
        ended = [node for node in nodes if node.ended]
        # A node can be no quicker than its own link, or the origin's.
        times = [(it.ended - it.starts) * min(it.rate, LINK) / done.size for it in ended]
        columns = [
            f"{statistics.median(values):{style}}, {max(values):{style}}"
            for values, style in (
                (times, ".2f"),
                ([len(it.contacts) for it in ended], ".0f"),
                ([it.notes + it.requests for it in ended], ",.0f"),
            )
        ]
        columns.insert(1, f"{done.origin_bytes / done.size:.2f}")
        links = "unequal, with churn" if rough else "equal"
        print(f"| {count:,} | {links} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
