"""A vLLM server that takes up each new version of its source."""

import asyncio
import functools
import importlib
import logging
from typing import Any

from preheat._cache import Cache, OpenedModel, core_of
from preheat._cache.following import Follower
from preheat._transfer import CallContext
from preheat.integrations._engines import EngineModel, RankState

_POLL = 0.1  # each look at the workers' download takes a turn of the engine's loop

_log = logging.getLogger("vllm.preheat")


class ServerFollower:
    """Runs in the API server. The workers fetch each version, and serve on while they do."""

    _engine: Any
    _loop: asyncio.AbstractEventLoop

    def __init__(self, typed: str, revision: str | None, cache: Cache) -> None:
        self._typed = typed
        self._versions = Follower(core_of(cache), EngineModel.asked(typed, revision), self._fetch)

    def start_with_server(self) -> None:
        """Follow for the next `AsyncLLM` that is made. Of several API servers, the first does."""
        kind: Any = importlib.import_module("vllm.v1.engine.async_llm").AsyncLLM
        start = kind.__init__

        @functools.wraps(start)
        def start_following(engine: Any, *arguments: Any, **options: Any) -> None:
            kind.__init__ = start
            start(engine, *arguments, **options)
            if not options.get("client_index"):
                engine.preheat_task = asyncio.get_running_loop().create_task(self.follow(engine))

        kind.__init__ = start_following

    async def follow(self, engine: Any) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        try:
            with self._versions:
                async for version, state in self._versions:
                    if state is RankState.READY:
                        await self._swap(version)
        except Exception:
            _log.exception("No longer following new weights.")

    def _fetch(self, opened: OpenedModel, call: CallContext) -> tuple[EngineModel, RankState]:
        """In the follower's thread, which warns of an error and tries again."""
        version = EngineModel.of(self._typed, opened.source)
        while True:
            asking = self._engine.collective_rpc("preheat_fetch", args=(*version, False))
            state = RankState.of(asyncio.run_coroutine_threadsafe(asking, self._loop).result())
            if state is not RankState.FETCHING:
                return version, state
            call.sleep(_POLL)

    async def _swap(self, version: EngineModel) -> None:
        """Requests under way end on the old weights, and new ones wait."""
        engine = self._engine
        was_paused = await engine.is_paused()
        await engine.pause_generation(mode="wait", clear_cache=True)
        try:
            await engine.collective_rpc("preheat_reload", args=tuple(version))
        except Exception:
            _log.error("Stopping, since the model may now have weights of two versions.")
            engine.shutdown()
            raise
        await engine.update_weight_version(version.revision)
        if not was_paused:
            await engine.resume_generation()
        _log.info("Now serving %s", version.source)
