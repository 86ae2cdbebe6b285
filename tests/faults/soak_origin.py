"""The soak's models, and the hub that serves them badly."""

import contextlib
import random

from tests.faults import acts
from tests.faults.soak_client import digest
from tests.faults.workers import Worker
from tests.support import faults, models
from tests.support.scene import MB, stack

LAYERS = 4
FAULT_RATE = 0.06  # of the hub's replies; few enough that most loads get through
KINDS = {
    "single": lambda seed: models.llama(LAYERS, 48, seed=seed),
    "shards": lambda seed: models.llama(LAYERS, 64, shards=3, seed=seed),
    "gguf": lambda seed: models.gguf_llama(LAYERS, 96, seed=seed),
    # Its last tensor has two blocks, and the others start and end inside pages.
    "blocks": lambda seed: models.checkpoint(
        stack(1, 4 * MB + 999, seed) | dict(list(stack(LAYERS, 99_999, seed).items())[1:])
    ),
}
ANY_REPLY = [
    faults.drop(),
    faults.stall(seconds=0.3),
    faults.status(500),
    faults.status(503),
    faults.status(429, retry_after=1),
]
FILE_REPLY = [faults.ignore_range(), faults.wider(), faults.shorter(), faults.chunked()]


class Origin:
    """Each kind of model with manifests and without, in two versions of the same size."""

    def __init__(self, hub, folder, seed, count):
        """`count` is told of each fault."""
        self.hub, self._count = hub, count
        self._chance = random.Random(seed)
        self._files, self._tensors, self._commits = {}, {}, {}
        seeds = iter(range(4 * len(KINDS)))
        places = {
            (f"{owner}/{kind}", version): models.write(
                make(next(seeds)), folder / owner / f"{kind}{version}"
            )
            for owner in ("plain", "hashed")
            for kind, make in KINDS.items()
            for version in (0, 1)
        }
        with contextlib.closing(Worker(folder / "hash.log")) as worker:
            worker.begin(acts.command, "hash", folder / "hashed")
            assert worker.wait() == 0, worker.log.read_text()
        for key, place in places.items():
            self._files[key] = models.read(place)
            self._tensors[key] = models.reference(self._files[key])
            self._commits[key] = hub.add(key[0], self._files[key])
        # The largest kind costs as much as ten of another, and is asked for a third as often.
        self.repos = [repo for repo, _ in places for _ in range(1 if "blocks" in repo else 3)]
        hub.redirect = True
        hub.rate = 20 * MB  # so that a kill often finds a transfer half done

    def misbehave(self):
        self.hub.fail(self._fault, times=None, path="*")

    def _fault(self, request, reply):
        if self._chance.random() >= FAULT_RATE:
            return None
        self._count("hub faults")
        choices = ANY_REPLY + FILE_REPLY * bool(reply.blob)
        # Without a manifest, no hash covers the bytes of a partial fetch.
        if reply.blob and reply.blob.lfs and "/hashed/" in request.path:
            choices += [faults.flip()] * len(choices)
        if reply.body:
            reply.at = self._chance.randrange(reply.start, reply.end)
        return self._chance.choice(choices)(request, reply)

    def retrain(self, chance):
        """Move a branch to either version."""
        repo = chance.choice(self.repos)
        self.hub.add(repo, self._files[repo, chance.randrange(2)])

    def order(self, chance, how):
        """An order for a client, and the answers that are right: one for each version allowed."""
        repo, versions = chance.choice(self.repos), [0, 1]
        source, layers, rows = f"hf://{repo}", None, None
        if chance.random() < 0.3:
            versions = [chance.choice(versions)]
            source += "@" + self._commits[repo, versions[0]]
        wanted = [(self._files if how == "pull" else self._tensors)[repo, v] for v in versions]
        if how == "slices":
            lengths = {name: len(tensor) for name, tensor in wanted[0].items()}
            names = chance.sample(sorted(lengths), 3)
            rows = {name: sorted(chance.sample(range(lengths[name] + 1), 2)) for name in names}
            wanted = [{name: each[name][slice(*rows[name])] for name in names} for each in wanted]
        elif how != "pull" and chance.random() < 0.6:
            layers = chance.sample(range(LAYERS), chance.randint(1, 2))
            wanted = [models.layers_of(each, layers) for each in wanted]
        right = [{name: digest(value) for name, value in each.items()} for each in wanted]
        return {"how": how, "source": source, "layers": layers, "rows": rows}, right
