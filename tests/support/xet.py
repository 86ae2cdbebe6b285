"""The hub with Xet, for the real hf_xet. Run that only inside `namespace`, and with `env`.

nginx serves each large file twice: as it is, and as xorbs that are written beforehand, so that
both cost it the same. Python answers only the question of which xorbs make up a file.
"""

import hashlib
import json
import re

from tests.support.hub import head
from tests.support.nginx import NginxHub
from tests.support.wire import Port, Reply, parse_range

CHUNK = 128 << 10  # the largest that Xet allows, and so the cheapest for a client
XORB = 16 << 20  # a request each. The hub's are up to 64 MiB, which leaves fewer to run at once
TOKEN = "xet-test-token"


def xet_hash(*parts):
    """Any name will do, since hf_xet checks no content against it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def xorb(data):
    """Chunks, each behind a version of 0, its size, a compression scheme of 0, and its size."""
    pieces = []
    for start in range(0, len(data), CHUNK):
        chunk = data[start : start + CHUNK]
        pieces += [2 * (b"\0" + len(chunk).to_bytes(3, "little")), chunk]
    return b"".join(pieces)


def list_xet_hashes(hub):
    """Have a `Hub` list a Xet hash for each large file, until it is healed. It serves none."""

    def fault(request, reply):
        rows = json.loads(reply.body)
        return Reply.json([r | {"xetHash": xet_hash(r["lfs"])} if "lfs" in r else r for r in rows])

    hub.fail(fault, path="/api/*/tree/*", times=None)


class XetHub(NginxHub):
    """`sent(".xorb")` counts the bytes that went by Xet."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.env["HF_XET_TELEMETRY_ENABLED"] = "0"
        self._sizes = {}
        self._cas = Port("cas", self._answer)
        self._cas.up()

    def __exit__(self, *error):
        self._cas.down()
        self._cas.close()
        super().__exit__(*error)

    def _describe(self, commit, blob):
        row, headers = super()._describe(commit, blob)
        if not blob.lfs:
            return row, headers
        name = xet_hash(blob.sha256)
        self._sizes[name] = blob.size
        for start in range(0, blob.size, XORB):
            self.put({f"{xet_hash(name, start)}.xorb": xorb(blob.data[start : start + XORB])})
        tokens = f"/api/models/{commit.repo}/xet-read-token/"
        grant = {"casUrl": self._cas.url, "accessToken": TOKEN, "exp": 4_000_000_000}
        names = "X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"
        directives = self._headers(dict(zip(names, grant.values(), strict=True)))
        self._route(tokens, f"{directives} return 200 '{json.dumps(grant)}';", exact=False)
        headers |= {"X-Xet-Hash": name, "X-Xet-Refresh-Route": self.url + tokens + commit.sha}
        return row | {"xetHash": name}, headers

    def _answer(self, sock, request):
        found = re.fullmatch(r"/v2/reconstructions/(\w+)", request.path)
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            reply = Reply(401)
        elif found and found[1] in self._sizes:
            reply = self._reconstruction(found[1], request.headers.get("Range", ""))
        else:
            reply = Reply(404)
        sock.sendall(head(reply) + reply.body)
        return True

    def _reconstruction(self, name, asked):
        """The chunks that cover a range of a file, and where to get them."""
        size = self._sizes[name]
        start, end = parse_range(asked, size) or (0, size)
        if start >= size:
            return Reply(416)
        terms, xorbs, end = [], {}, min(end, size)
        for base in range(start - start % XORB, end, XORB):
            first, stop = max(start - base, 0) // CHUNK, -(-min(end - base, XORB) // CHUNK)
            length = min(stop * CHUNK, size - base) - first * CHUNK
            chunks, part = {"start": first, "end": stop}, xet_hash(name, base)
            stored = {"start": first * (CHUNK + 8), "end": first * CHUNK + length + 8 * stop - 1}
            terms.append({"hash": part, "unpacked_length": length, "range": chunks})
            ranges = [{"chunks": chunks, "bytes": stored}]
            xorbs[part] = [{"url": f"{self.url}/{part}.xorb", "ranges": ranges}]
        plan = {"offset_into_first_range": start % CHUNK, "terms": terms, "xorbs": xorbs}
        return Reply.json(plan)
