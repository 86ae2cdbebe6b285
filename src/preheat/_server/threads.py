"""Blocking calls from the event loop, and tables of their results."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from preheat._system.threads import run_soon

K = TypeVar("K")
T = TypeVar("T")


def in_thread(function: Callable[[], T]) -> "asyncio.Future[T]":
    """It never queues: in a pool, calls that wait for an origin would keep out those for a disk."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    waiter = asyncio.wrap_future(future)
    waiter.add_done_callback(lambda it: it.cancelled() or it.exception())  # all may have left
    run_soon(run)
    return waiter


async def finishes(future: "asyncio.Future[T]", seconds: float | None) -> bool:
    """Wait that long at most. The future goes on either way."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


def remember(table: OrderedDict[K, T], key: K, value: T, most: int) -> T:
    """Put it in a table that holds the `most` recent."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
    return value
