"""Fuzz targets for what peers and pushers send, and for what a push writes."""

import contextlib
import http.client
import io
import json

import preheat
from preheat import _codec, _formats
from preheat._cache.servers.mdns import fields_of
from preheat._cache.servers.roster import Member
from preheat._formats import revisions
from preheat._formats.ties import ties_of
from preheat._http.response import Response
from preheat._http.urls import Place
from preheat._manifest import Header, TensorInfo, is_safe_path
from preheat._origins import group, push_messages
from preheat._origins.frames import FramedReply, RequestCoding
from preheat._peers import Neighbourhood, Schedule, WantedPieces, parse_blocks, parse_note
from preheat._server import incoming
from tests.faults.fuzz_routes import WEIGHTS, manifest_of
from tests.faults.fuzz_target import Target

KEY = bytes(32)
BASE = bytes(range(256)) * 8
NEW = b"\1" + BASE[1:]
CODED = [
    b"".join(_codec.encode(part, width, bases) for part in parts)
    for width in (1, 2, 8)
    for parts, bases in (([NEW[:1024], NEW[1024:]], {}), ([NEW], {KEY: BASE}))
]


def read_base(digest, skip, count):
    return BASE[skip : skip + count]


def coded(data):
    """As a push's block and as a reply's body, frames give the same bytes, or an error."""

    class Socket:
        can_fill = False

        def makefile(self, mode):
            return io.BytesIO(b"HTTP/1.1 200\r\nContent-Length: %d\r\n\r\n" % len(data) + data)

        close = release = shutdown = lambda self: None

    (raw := http.client.HTTPResponse(Socket())).begin()
    coding, got = RequestCoding(0, len(BASE), set()), b""
    coding.read_base, buffer = read_base, memoryview(bytearray(1500))
    with contextlib.suppress(preheat.Error):
        response = Response(Socket(), raw, "", Place("http", "peer", 80), "frames")
        reply = FramedReply(response, coding, lambda count: None)
        while count := reply.readinto(buffer):
            got += buffer[:count]
    assert _codec.decode(data, len(BASE), read_base) == got


def round_trip(data):
    """Any block comes back as it was, against any base."""
    width, half = 1 << (len(data) % 4), len(data) // 16 * 8
    new, old = data[:half], data[half : 2 * half]
    frames = _codec.encode(new, width, {KEY: old})
    assert len(frames) <= _codec.most_encoded(half)
    assert _codec.decode(frames, half, lambda _, skip, count: old[skip : skip + count]) == new


def announcement(data):
    """Under a true signature too, which no mutation would keep."""
    fields = fields_of(data)
    assert group.Announcement.verified(fields, KEY) is None
    fields.pop("mac", None)
    fields["mac"] = group._mac(KEY, "announcement", sorted(fields.items()))
    if (found := group.Announcement.verified(fields, KEY)) is None:
        raise preheat.Error("That is no announcement.")
    assert group.Announcement.verified(found.signed(KEY), KEY) == found
    assert Member.reached(found, []).url.startswith(("http://", "https://"))


def note(data):
    """Whatever a neighbour says, the schedule asks only for pieces that are wanted."""
    said, size = parse_note(data), 8 << 20
    (around := Neighbourhood("own", "model")).list_members(frozenset({"own", "a", "b"}))
    schedule = Schedule(around)
    schedule.add(wish := WantedPieces("k", range(0, size + 1, 1 << 19), [(0, size)]), 0)
    schedule.hear(said, 0)
    schedule.note({}, said)
    for now in (0.1, 1, 5, 20, 60):
        steps = schedule.step(now)
        assert all(0 <= it.span[0] < it.span[1] <= size for it in steps.begin)
        for neighbour in steps.tell:
            schedule.answered(neighbour, said, now)
        for assignment in steps.begin[:1]:
            wish.missing &= ~assignment.pieces
        for assignment in steps.begin[1:2]:
            schedule.failed(assignment)


def record(data):
    """Under the revision that its files make, which no mutation would keep."""
    files = revisions._parse("record", data, revisions.RevisionRecord).files
    parsed = revisions.parse_record("record", data, revisions.files_of(files)[0].pushed)
    assert all(is_safe_path(file.path) for file in parsed.files)


def offer(data):
    """A path, a manifest and a header, with a line each."""
    path, _, rest = data.partition(b"\n")
    manifest, _, head = rest.partition(b"\n")
    manifest = _formats.parse_manifest("manifest", manifest)
    layout = incoming.layout_of(path.decode(errors="surrogateescape"), manifest, head)
    assert all(map(layout.is_block, manifest.blocks))


def ties(data):
    tensors = [TensorInfo("a", "U8", (1,), 0, 1)]
    found = ties_of(Header(0, tensors, {"preheat.ties": data.decode(errors="surrogateescape")}))
    assert set(found.values()) <= {"a"} - found.keys()


def offer_of(path):
    manifest = manifest_of(WEIGHTS)
    head = WEIGHTS[: manifest.header_size]
    return f"{path}\n".encode() + _formats.encode_manifest(manifest) + head


FIELDS = [f"id={'0' * 32}", "name=a", "scheme=http", "addresses=10.0.0.1,127.0.0.1", "port=7070"]
NOTE = {"id": "a", "serial": 2, "tier": 0, "seeks": True, "others": [["b", 0]]}
STANDING = {"has": [[0, 2 << 20]], "wants": [[0, 8 << 20]], "claims": [[2 << 20, 4 << 20]]}
RECORDED = [revisions.RecordedFile(path, 1, "0" * 64) for path in ("a/b", "a/b.preheat.json")]
TARGETS = {
    "codec": Target(coded, CODED),
    "deltas": Target(round_trip, [NEW + BASE, bytes(97), BASE[:202] * 2]),
    "announcement": Target(
        announcement,
        [b"".join(bytes([len(it)]) + it.encode() for it in (*FIELDS, "since=1", "mac=ab"))],
    ),
    "note": Target(note, [json.dumps(NOTE | {"files": {"k": STANDING}}).encode()]),
    "blocks": Target(lambda data: parse_blocks(data.decode("latin-1")), [b'[[0,9,"AAAA",1,"a"]]']),
    "pointer": Target(
        lambda data: revisions.parse_pointer("pointer", data),
        [revisions.encode(revisions.Pointer(1, "0" * 32))],
    ),
    "record": Target(record, [revisions.encode(revisions.RevisionRecord(1, 0.5, RECORDED))]),
    "offer": Target(offer, [offer_of("m.safetensors"), offer_of("params_shard_0.bin")]),
    "sent": Target(
        lambda data: list(push_messages.blocks_in(data)),
        [2 * (push_messages.BLOCK_HEAD.pack(0, 2, False) + b"ab")],
    ),
    "ties": Target(ties, [b'{"b":"a","a":"c"}']),
}
