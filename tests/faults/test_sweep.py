"""Fail each write, rename, sync, lock and request in turn: once, for good, and by a kill.

By default a seeded sample. `SWEEP=all` tries every case, and `SWEEP=40` that many of each scene's.
"""

import itertools
import os
import random
import shutil
import sys
import traceback

import pytest

from tests.faults import load_scenes, push_scenes
from tests.faults.scenes import Fault, modes_of

SWEEP = os.environ.get("SWEEP")
SCENES = [
    *(load_scenes.Pull, load_scenes.PullThatEvicts, load_scenes.BehindALoad),
    *(load_scenes.Run, load_scenes.SwarmOfThree),
    *(push_scenes.PushToFolder, push_scenes.PushToBucket),
    *(push_scenes.PushToServer, push_scenes.ServerOfAPush),
    *(push_scenes.FollowAServer, push_scenes.FollowAFolder, push_scenes.FollowTheHub),
]

pytestmark = pytest.mark.timeout(0 if SWEEP else 300)


def cases_of(scene, counts):
    """In an order that goes round the kinds and the modes, so that any first few are a sample."""
    chance, rows = random.Random(f"{scene.__name__} {SWEEP}"), []
    for turn in range(4):
        for index, kind in enumerate(scene.kinds):
            assert counts[kind], f"it makes no call of the kind {kind}"
            modes, numbers = modes_of(kind), range(1, counts[kind] + 1)
            if turn < len(modes):
                mode = modes[(turn + index + SCENES.index(scene)) % len(modes)]
                rows.append([Fault(kind, it, mode) for it in chance.sample(numbers, len(numbers))])
    cases = [case for column in itertools.zip_longest(*rows) for case in column if case]
    return cases if SWEEP == "all" else cases[: int(SWEEP or scene.sample)]


@pytest.mark.parametrize("scene", SCENES, ids=lambda scene: scene.__name__)
def test_the_promises_hold_after_a_fault_at_any_call(scene, tmp_path, request):
    if scene is load_scenes.BehindALoad and sys.platform != "linux":
        pytest.skip("it needs files in memory")

    def play(fault):
        folder = tmp_path / "-".join(map(str, fault)).replace(" ", "-")
        with scene(folder, fault, request.getfixturevalue) as case:
            case.play()
        shutil.rmtree(folder)
        return case

    # What has returned outlasts a power cut. That case also counts the calls.
    counts, failed, struck = play(Fault(mode="power cut")).counts, [], 0
    for fault in (cases := cases_of(scene, counts)):
        try:
            struck += bool(play(fault).injector.struck or fault.kind == "reply")
        except Exception:
            failed.append(fault)
            print(f"{fault}:\n{traceback.format_exc(-4)}", flush=True)
    print(f"{scene.__name__}: {len(cases)} cases, of which {struck} struck. Calls: {counts}")
    assert not failed
    assert struck or len(cases) < 6  # threads may make fewer calls than they did at first
