"""Building and parsing small files in memory."""

import json
import struct

from preheat._formats import parse_header, probe_size


class Origin:
    """Hands out no more than it is asked for after the first probe, and records each request."""

    def __init__(self, path, data, size=None):
        self.path, self.data, self.size = path, data, len(data) if size is None else size
        self.requests = [probe_size(self.size)]

    def need(self, count):
        assert count <= self.size
        if count > self.requests[-1]:
            self.requests.append(count)
        return self.data[: self.requests[-1]].ljust(self.requests[-1], b"\0")

    def parse(self):
        return parse_header(self.path, self.size, self.need)


def parse(path, data, size=None):
    return Origin(path, data, size).parse()


def bytes_of(data, tensor):
    return data[tensor.offset : tensor.offset + tensor.size]


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def safetensors_file(header, data_size=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_size)


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def pair(key, kind, value):
    return string(key) + struct.pack("<I", kind) + value


def row(name, shape, kind, offset):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)


def gguf_file(pairs=(), rows=(), data_size=0, version=3):
    head = b"GGUF" + struct.pack("<IQQ", version, len(rows), len(pairs))
    head += b"".join(pairs) + b"".join(rows)
    return head + bytes(-len(head) % 32 + data_size)
