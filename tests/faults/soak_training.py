"""One of the soak's names, with the trainer that pushes to it and the follower that keeps up."""

import threading
import time

from tests.faults import soak_client
from tests.faults.workers import HANG, Failure


class Training:
    def __init__(self, dest, trainer, follower, count):
        """`count` is told of each thing that happens."""
        self.dest, self.trainer, self.follower, self._count = dest, trainer, follower, count
        self._steps = {}
        """By the digests of their tensors."""
        self._begun = self._followed = 0
        self._changed = threading.Condition()

    def step_of(self, digests):
        step = self._steps.get(frozenset(digests.items()))
        assert step, f"WRONG BYTES from {self.dest}: they are not those of any one push"
        return step

    def push(self):
        """The next step, again and again until that ends well."""
        step, deadline = self._begun + 1, time.monotonic() + HANG
        tensors = soak_client.trained(step).items()
        self._steps[frozenset((name, soak_client.digest(it)) for name, it in tensors)] = step
        with self._changed:
            self._begun = step
            self._changed.notify()
        while True:
            try:
                self.trainer.ask(soak_client.push, self.dest, step)
                return self._count("pushes")
            except Failure as failure:
                self._count(f"pushes {failure.name}", failure)
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def follow(self, is_over):
        """Until it has the last step. It is asked as a push begins, so it has to wait for that."""
        newest = self._followed
        while not (is_over() and self._followed == self._begun):
            with self._changed:
                if not self._changed.wait_for(lambda: self._followed < self._begun, 0.1):
                    continue
            try:
                step = self.step_of(self.follower.ask(soak_client.follow, self.dest))
            except Failure as failure:
                if failure.name != "killed":
                    raise
                newest = 0  # with the origin down, a new one starts from its cache
                continue
            assert step > newest, f"the follower of {self.dest} went from step {newest} to {step}"
            self._followed = newest = step
            self._count("versions followed")
