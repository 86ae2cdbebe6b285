"""Daemon threads. An executor's are joined at exit, so a silent socket would hold up Ctrl-C."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from preheat._system.forks import guard_forks

T = TypeVar("T")
R = TypeVar("R")

_IDLE = 1.0  # seconds that a thread of `run_soon` waits for another call
_Inbox = queue.SimpleQueue[Callable[[], object]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def spawn(target: Callable[[], object], name: str, *, daemon: bool = True) -> threading.Thread:
    guard_forks()
    thread = threading.Thread(target=target, name=f"preheat-{name}", daemon=daemon)
    thread.start()
    return thread


def run_soon(target: Callable[[], object]) -> None:
    """At once: on a thread that has just finished another such call, or else on a new one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        spawn(lambda: _take_calls(inbox), "call")
    inbox.put(target)


def _take_calls(inbox: _Inbox) -> None:
    while True:
        try:
            target = inbox.get(timeout=_IDLE)
        except queue.Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # it has just been taken
                continue
        target()
        del target  # which may keep a file open
        _idle.append(inbox)


def parallel(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`function` of each item, in order. After an error no new item starts, and it is raised."""
    if len(items) <= 1 or threads <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    todo = iter(range(len(items)))

    def call() -> None:
        while not errors and (index := next(todo, None)) is not None:
            try:
                results[index] = function(items[index])
            except BaseException as error:
                errors[index] = error

    try:
        for thread in [spawn(call, "parallel") for _ in range(min(threads, len(items)))]:
            thread.join()
    except BaseException as interrupt:
        errors[-1] = interrupt
        raise
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def within(seconds: float, function: Callable[[], R]) -> R:
    """`function()`, or `TimeoutError`. It bounds what has no time-out of its own, such as DNS."""
    results: list[R] = []
    errors: list[BaseException] = []

    def call() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    spawn(call, "check").join(seconds)
    if errors:
        raise errors.pop()
    if not results:
        raise TimeoutError
    return results[0]
