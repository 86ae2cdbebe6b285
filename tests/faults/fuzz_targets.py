"""Every fuzz target by name. Those for files, sources and llama.cpp's frames are here."""

import base64
import contextlib
import io
import shutil
import struct
import zlib
from pathlib import Path

from blake3 import blake3

import preheat
from preheat import _formats
from preheat._formats import embedded
from preheat._llama import protocol
from preheat._manifest import BLOCK_SIZE, Block, is_safe_path
from preheat._origins import parse_destination, parse_source
from preheat._plans.planfile import read_plan
from preheat._run.exchange import read_body
from preheat._simulate.csvfile import read_trace
from preheat._store import DiskStore, journal
from preheat._store.disk_mirror import data_path
from preheat._store.journal import Frame, Kind
from preheat._store.ledger import ROW, pack
from tests.faults import fuzz_messages, fuzz_routes
from tests.faults.fuzz_target import Target
from tests.formats.helpers import parse
from tests.formats.test_mutations import JSON, WEIGHTS
from tests.server import fuzz_requests


def header(path, data):
    """As the whole file, and as the start of one of a terabyte."""

    def need(count):
        if count > len(data):
            raise preheat.OriginError("The rest did not arrive.")
        return data

    with contextlib.suppress(preheat.Error):
        _formats.parse_header(path, 1 << 40, need)
    return parse(path, data)


def gguf(data):
    """Any file that parses can be given hashes, and has the same tensors then."""
    before = header("m.gguf", data)
    digests = {tensor.name: [bytes(32)] * bool(tensor.size) for tensor in before.tensors}
    head = _formats.embed_hashes(data[: before.size], len(data), digests, {})
    after = parse("m.gguf", head + data[before.size :])
    assert after.embedded is not None
    assert [(t.name, t.offset - after.size, t.size) for t in after.tensors] == [
        (t.name, t.offset - before.size, t.size) for t in before.tensors
    ]


HASHED = parse("m.gguf", WEIGHTS["m.gguf"])


def hashes(data):
    """A GGUF's hashes under a true seal, which no mutation of a whole file would keep."""
    digests, _, fnv = data.decode(errors="replace").partition("\n")
    seal = embedded._seal(HASHED.tensors, digests, fnv)
    values = {"version": 1, "tensors": seal, "blake3": digests, "fnv1a64": fnv}
    values = {embedded.PREFIX + key: value for key, value in values.items()}
    if found := embedded.attach(HASHED, len(WEIGHTS["m.gguf"]), values).embedded:
        assert manifest(_formats.encode_manifest(found)) == found


def index(path, data):
    parsed = _formats.parse_index(path, data)
    assert all(map(is_safe_path, parsed.weight_map.values()))
    for shard, described in parsed.headers.items():
        assert all(t.offset + t.size <= parsed.sizes[shard] for t in described.tensors)


def manifest(data):
    parsed = _formats.parse_manifest("m.preheat.json", data)
    assert all(0 < b.size <= min(BLOCK_SIZE, parsed.size - b.offset) for b in parsed.blocks)
    assert _formats.parse_manifest("m.preheat.json", _formats.encode_manifest(parsed)) == parsed
    return parsed


def saved(data):
    Path("input").unlink(missing_ok=True)  # ext4 flushes a file that is written over
    Path("input").write_bytes(data)
    return "input"


def plan(data):
    assert all(0 <= (wish.share or 0) <= 1 for wish in read_plan(saved(data)).models)


def trace(data):
    parsed = read_trace(saved(data))
    times = [time for time, _ in parsed.requests]
    assert times == sorted(times)
    assert all(parsed.sizes[model] >= 0 for _, model in parsed.requests)


def source(data):
    text = data.decode(errors="surrogateescape")  # as a command's arguments are
    with contextlib.suppress(preheat.Error):
        parse_destination(text)
    parsed = parse_source(text)
    assert str(parsed)
    assert parsed.scheme == "local" or not parsed.path or is_safe_path(parsed.path)


def frames(data):
    """A frame means the same whether or not the next has arrived."""
    protocol.parse_reply(data)
    with contextlib.suppress(preheat.Error):
        protocol.parse_hello(data)
    while request := protocol.parse_request(data):
        assert protocol.parse_request(data[: request.length]) == request
        data = data[request.length :]


KEY, GENERATION, CONTENT = "0" * 32, b"GENERATE", bytes(range(200))
BLOCKS = [Block(at, 50, blake3(CONTENT[at : at + 50]).digest()) for at in range(0, 200, 50)]
LEDGER = journal.encode_head(GENERATION, len(CONTENT)) + b"".join(
    journal.encode(GENERATION, Frame(kind, level, start, end, b"old boot", 0, pack(blocks)))
    for kind, level, start, end, blocks in [
        (Kind.RESERVED, 0, 0, 200, []),
        (Kind.BLOCKS, 0, 0, 100, BLOCKS[:2]),
        (Kind.SYNCED, 0, 0, 200, []),
        (Kind.BLOCKS, 2, 150, 200, BLOCKS[3:]),
        (Kind.VOUCHED, 1, 0, 100, []),
    ]
)


def with_true_crcs(data):
    """No mutation would get past a frame's CRC."""
    head, *bodies = data[journal.HEAD.size :].split(GENERATION)
    mended = data[: journal.HEAD.size] + head
    for body in bodies:
        rows = int.from_bytes(body[4:8], "little")
        frame = (GENERATION + body)[: journal.FRAME_SIZE - 4 + rows * ROW.size]
        mended += frame + struct.pack("<I", zlib.crc32(frame))
    return mended


def ledger(data):
    for version in (data, with_true_crcs(data)):
        shutil.rmtree("store/files", ignore_errors=True)
        store = DiskStore(Path("store").absolute())
        store.files.mkdir(parents=True)
        path = store.files / f"{KEY}.ledger"
        path.write_bytes(version)
        data_path(path, GENERATION).write_bytes(CONTENT)
        store.find({BLOCKS[0].digest})
        for look in (store.peek, store.hold):
            if mirror := look(KEY, len(CONTENT)):
                with contextlib.closing(mirror):
                    blocks = mirror.ledger.blocks()
                    for block in set(blocks) - set(mirror.damaged(blocks)):
                        held = CONTENT[block.offset : block.offset + block.size]
                        assert blake3(held).digest() == block.digest


PLANS = [
    "max_size: 2 GiB\nmodels:\n  - &a {source: hf://org/a, share: 40%, layers: [0, '2:4']}\n"
    "  - <<: *a\n    names: ['*.mlp.*']\n    stack: h\n"
    "  - source: s3://b/m\n    stage: [0, 2]\n  - source: ./m\n    whole: yes  # all\n",
    '["hf://org/a", {"source": "org/b", "share": 0.25, "stage": "0:8"}]',
]
TRACES = [
    "time,model,size\n2026-01-02T03:04:05.5+01:00,a,1.5GB\n2026-01-02 03:05:00Z,b,20 MiB\n",
    '# log\nDate;Time;Model;Size (MB)\n31.01.2026;1:02 PM;"a;b";1.234,5\nTotal;;;3\n',
    "timestamp_ms\tmodel\n1700000000000\ta\n1.7e12\tb\n",
    "12:00:01,a\n12:00:02.5,b\n",
]
SOURCES = [
    "hf://org/name@refs/pr/1/folder/model.gguf:Q4_K_M",
    "https://huggingface.co/org/name/resolve/main/a%20b.safetensors?download=true",
    "https://user:word@[::1]:8443/m/layer-{layer_id}.safetensors?X-Amz-Signature=1&v=2",
    "s3://bucket/prefix/model.safetensors@" + "ab" * 16,
    "abfss://container@account.dfs.core.windows.net/m",
    "file://localhost/%74mp/../",
    "'./'",
]
RECORD = bytes(228) + b"blk.0.attn_q.weight".ljust(68, b"\0")
FRAMES = [
    protocol.hello_request() + protocol.get_tensor(RECORD, 0, 8),
    protocol.set_tensor(RECORD, 0, 40, cache=True) + bytes(40) + protocol.hello_request(),
]
INDEX, MLC = "m.safetensors.index.json", "tensor-cache.json"


def saves(texts):
    return [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-16")]


TARGETS = {
    "safetensors": Target(lambda data: header("m.safetensors", data), [WEIGHTS["m.safetensors"]]),
    "index": Target(lambda data: index(INDEX, data), saves([JSON[INDEX][1].decode()])),
    "gguf": Target(gguf, [WEIGHTS["m.gguf"]]),
    "parts": Target(fuzz_requests.joined, [WEIGHTS["m.gguf"]]),
    "requests": Target(fuzz_requests.request, fuzz_requests.REQUESTS),
    "hashes": Target(hashes, [base64.b64encode(bytes(64)) + b"\n0123456789abcdef,"]),
    "mlc": Target(lambda data: index(MLC, data), [JSON[MLC][1]]),
    "manifest": Target(manifest, [JSON["m.gguf.preheat.json"][1]]),
    "plan": Target(plan, saves(PLANS)),
    "trace": Target(trace, saves(TRACES)),
    "source": Target(source, [text.encode() for text in SOURCES]),
    "frames": Target(frames, FRAMES),
    "ledger": Target(ledger, [LEDGER]),
    "chunks": Target(
        lambda data: read_body(io.BytesIO(data), "", chunked=True), [b"2;a\r\nab\r\n0\r\n\r\n"]
    ),
    **fuzz_messages.TARGETS,
    **fuzz_routes.TARGETS,
}
