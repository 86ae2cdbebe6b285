"""The limit of any loader that keeps a cache: receive the bytes, write them, do nothing else."""

import filecmp
import http.client
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, zip_longest
from queue import SimpleQueue
from urllib.parse import urlsplit

from benchmarks.harness import Runner

REQUEST_SIZE = 16 << 20  # long enough that the cost of a request vanishes
BUFFER_SIZE = 1 << 20  # stays in the CPU's cache between the read and the write


def limit(urls, counts=(2, 4, 8)):
    """Runners that copy `{original Path: its plain HTTP URL}`, at several connection counts."""

    def same(scratch):
        return all(filecmp.cmp(path, scratch / path.name, shallow=False) for path in urls)

    return [
        Runner(
            f"the limit ({count} connections)",
            lambda scratch, count=count: download(urls, scratch, count),
            same,
        )
        for count in counts
    ]


def download(urls, scratch, connections):
    with ExitStack() as files:
        plans = []
        for path, url in urls.items():
            fd = files.enter_context((scratch / path.name).open("wb")).fileno()
            size = path.stat().st_size
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(fd, 0, size)
            starts = range(0, size, REQUEST_SIZE)
            plans.append([(url, fd, start, min(start + REQUEST_SIZE, size)) for start in starts])
        # Files in turn, so that writers seldom wait for the same file's lock.
        queue = SimpleQueue()
        for request in [*filter(None, chain(*zip_longest(*plans))), *[None] * connections]:
            queue.put(request)
        with ThreadPoolExecutor(connections) as pool:
            list(pool.map(receive, [urlsplit(url).netloc] * connections, [queue] * connections))
    return scratch


def receive(host, queue):
    buffer = memoryview(bytearray(BUFFER_SIZE))
    with closing(http.client.HTTPConnection(host)) as connection:
        for url, fd, start, end in iter(queue.get, None):
            target = url.partition(host)[2]
            connection.request("GET", target, headers={"Range": f"bytes={start}-{end - 1}"})
            reply = connection.getresponse()
            while count := reply.readinto(buffer):
                start += os.pwrite(fd, buffer[:count], start)
