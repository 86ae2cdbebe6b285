"""A trainer pushes each step to a server, and two followers take it up in place.

    python examples/trainer.py --steps 20

Each is a process with a cache of its own, as on a machine of its own. After each step, the
followers' logits are compared with the trainer's.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import preheat

SOURCE = "preheat://team/policy"
TEXT = torch.tensor([list(b"The capital of France is Paris. The capital of Peru is Lima.")])


class Policy(nn.Module):
    """A small language model of bytes, whose head is tied to its embedding."""

    def __init__(self, width=128):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, 256, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def logits_of(model):
    with torch.inference_mode():
        return model(TEXT).numpy()


def follower(cache, trainer):
    torch.set_num_threads(1)  # as the trainer has, so that sums come in the same order
    model = Policy()
    for version in preheat.Cache(cache).follow(SOURCE):
        version.load_into(model)
        trainer.send((version.source, logits_of(model)))


def train(cache, followers, steps):
    torch.set_num_threads(1)
    model, cache = Policy(), preheat.Cache(cache)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(TEXT)[0, :-1], TEXT[0, 1:])
        loss.backward()
        optimizer.step()

        began = time.monotonic()
        pinned = cache.push(model.state_dict(), SOURCE, keep=3)
        replies = [each.recv() for each in followers]
        seconds, own = time.monotonic() - began, logits_of(model)
        if not all(source == pinned and (logits == own).all() for source, logits in replies):
            raise SystemExit(f"error: after step {step}, a follower's logits differ")
        print(f"step {step}: loss {loss.item():.3f}, equal logits on both after {seconds:.2f} s")


@contextlib.contextmanager
def server(cache):
    """`preheat serve` on a free loopback port, with this process's settings pointing to it."""
    os.environ["PREHEAT_WRITE_TOKEN"] = secrets.token_hex(16)
    command = [sys.executable, "-m", "preheat", "serve", "--port", "0"]
    env = os.environ | {"PREHEAT_CACHE": str(cache), "PREHEAT_SERVERS": ""}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := re.search(r"http://\S+", process.stdout.readline())):
                raise SystemExit("error: the server did not start; its own message is above")
            os.environ["PREHEAT_SERVERS"] = url[0]
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def started_follower(cache):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        (process := context.Process(target=follower, args=(cache, theirs))).start()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(server(folder / "server"))
        followers = [stack.enter_context(started_follower(folder / name)) for name in "ab"]
        train(folder / "trainer", followers, steps)


if __name__ == "__main__":
    try:
        main()
    except preheat.Error as error:
        raise SystemExit(f"error: {error}") from None
    except EOFError:
        raise SystemExit("error: a follower ended; its own message is above") from None
