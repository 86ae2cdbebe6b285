import threading
import types

import pytest

from preheat._manifest import BLOCK_SIZE
from preheat._transfer import Priority, host_queue
from preheat._transfer.governor import FEWEST_CONNECTIONS
from preheat._transfer.host_queue import HostQueue
from tests.support.scene import until


class Task:
    def __init__(self, scene, name, priority=0, position=0, rest=None):
        self.scene, self.name, self.priority, self.position = scene, name, priority, position
        self.rest, self.ends = rest, threading.Event()

    def cut(self, size):
        self.size = size
        self.scene.started.append(self.name)  # under the queue's lock, so the order is exact
        return self.rest

    def run(self, queue, buffer):
        self.ends.wait(60)


class Scene:
    """A queue whose clock stands still until it is moved. Tasks run until they are ended."""

    def __init__(self):
        self.now, self.queue, self.started, self.tasks = 1000.0, HostQueue("host"), [], []
        self.looks = 0

    def monotonic(self):
        self.looks += 1
        return self.now

    def submit(self, name, *, delay=0.0, **options):
        self.tasks.append(task := Task(self, name, **options))
        self.queue.submit(task, delay)
        return task

    def fill(self, priority=0):
        tasks = [self.submit("busy", priority=priority) for _ in range(FEWEST_CONNECTIONS)]
        self.settled(FEWEST_CONNECTIONS)
        self.started.clear()
        return tasks

    def settled(self, count):
        """What has started, once that is `count` tasks and idle workers have looked again."""
        until(lambda: len(self.started) >= count)
        looks = self.looks
        until(
            lambda: (
                self.looks > looks + 2 * self.queue._idle_workers or not self.queue._idle_workers
            )
        )
        return self.started


@pytest.fixture
def scene(monkeypatch):
    scene = Scene()
    monkeypatch.setattr(host_queue, "time", types.SimpleNamespace(monotonic=scene.monotonic))
    monkeypatch.setattr(host_queue, "_WORKER_IDLE", 0.005)
    yield scene
    for task in scene.tasks:
        task.ends.set()
    until(lambda: setattr(scene, "now", scene.now + 10) or not scene.queue._idle_workers)


def test_tasks_start_by_priority_then_position_then_arrival(scene):
    first, *_ = scene.fill()
    for name, priority, position in ("e", 2, 0), ("d", 1, 0), ("b", 0, 9), ("c", 0, 9), ("a", 0, 5):
        scene.submit(name, priority=priority, position=position).ends.set()
    assert scene.settled(0) == []
    first.ends.set()
    assert scene.settled(5) == list("abcde")


def test_what_is_cut_off_a_task_is_queued(scene):
    (rest := Task(scene, "rest", position=7)).ends.set()
    task = scene.submit("first", rest=rest)
    assert scene.settled(2) == ["first", "rest"]
    assert (task.size, scene.queue.clock) == (BLOCK_SIZE, 7)


def test_the_foreground_does_not_queue_behind_running_background_tasks(scene):
    scene.fill(Priority.BACKGROUND)
    scene.submit("ahead", priority=Priority.READ_AHEAD)
    for position in range(FEWEST_CONNECTIONS + 1):
        scene.submit(position, position=position)
    assert scene.settled(FEWEST_CONNECTIONS) == list(range(FEWEST_CONNECTIONS))


def test_a_delayed_task_lets_others_pass_until_it_is_due(scene):
    scene.submit("later", delay=5)
    scene.submit("now", position=9)
    assert scene.settled(1) == ["now"]
    scene.now += 5
    assert scene.settled(2) == ["now", "later"]


@pytest.mark.parametrize(("failures", "host_asked"), [(2, False), (1, True)])
def test_several_failures_or_a_retry_after_pause_the_host(scene, failures, host_asked):
    for _ in range(failures):
        scene.queue.failed(5, host_asked=host_asked)
    scene.submit("task")
    assert scene.settled(0) == []
    scene.now += 5
    assert scene.settled(1) == ["task"]


def test_failures_with_bytes_between_them_pause_nothing(scene):
    for _ in range(3):
        scene.queue.failed(5, host_asked=False)
        scene.queue.received(1, scene.now)
    scene.submit("task")
    assert scene.settled(1) == ["task"]


def test_an_abandoned_task_frees_its_place_while_it_still_runs(scene):
    stuck, *_ = scene.fill()
    scene.submit("next")
    assert scene.settled(0) == []
    scene.queue.abandon(stuck)
    assert scene.settled(1) == ["next"]
