"""One machine of the `follow` case: it holds a model in a module, and does as it is told.

Each line on stdin is a method's name and its arguments in JSON. The reply is a line too.
"""

import io
import json
import sys
import time

import boto3
import ml_dtypes
import safetensors.torch
import torch
from boto3.s3.transfer import TransferConfig

import preheat
from benchmarks.runners import checksums
from tests.support.versions import stepped


class Node:
    def __init__(self, weights):
        self.module, self.follower = torch.nn.Module(), None
        for name, tensor in safetensors.torch.load_file(weights).items():
            *path, leaf = name.split(".")
            owner = self.module
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, torch.nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(leaf, torch.nn.Parameter(tensor.clone()))

    def checksums(self):
        return checksums(self.module.state_dict())

    def step(self):
        """One value in a hundred moves to its neighbour."""
        for tensor in self.module.state_dict().values():
            values = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            values[...] = stepped({"": values})[""]

    def push(self, source):
        preheat.push(self.module.state_dict(), source, keep=2)

    def follow(self, source):
        """Returns when the version had been fetched."""
        self.follower = self.follower or preheat.follow(source)
        version, fetched = next(self.follower), time.monotonic()
        version.load_into(self.module)
        return fetched

    def upload(self, bucket, key):
        """From memory, as `push` does."""
        body = io.BytesIO(safetensors.torch.save(self.module.state_dict()))
        self.s3.upload_fileobj(body, bucket, key, Config=TransferConfig(max_concurrency=4))

    def connect(self):
        """Before the clock starts."""
        from runai_model_streamer import SafetensorsStreamer

        self.s3, self.streamer = boto3.client("s3"), SafetensorsStreamer

    def reload(self, url):
        state = self.module.state_dict()
        with self.streamer() as streamer:
            streamer.stream_file(url)
            for name, tensor in streamer.get_tensors():
                state[name].copy_(tensor)


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    node = Node(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        began = time.monotonic()  # the hosts share one clock
        result = getattr(node, method)(*arguments)
        print(json.dumps([began, time.monotonic(), result]), file=replies, flush=True)
