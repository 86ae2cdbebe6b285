"""Runs each probe once, in a few seconds, and changes nothing in the cache."""

import contextlib
import re
import warnings

import msgspec

from preheat._cache import CacheCore
from preheat._cache.opened import choose, components
from preheat._cache.servers import Resolved, Servers
from preheat._diagnosis import judgement, machine
from preheat._diagnosis.measurements import Measurements, ModelSize, NetworkProbe, OriginProbe
from preheat._diagnosis.network import ServerSurvey, attempt, time_origin
from preheat._diagnosis.sampling import PATIENCE
from preheat._diagnosis.settings import Login, SettingInEffect, in_effect, logins, misspelt
from preheat._errors import Error, PreheatWarning, UsageError
from preheat._formats.names import folder_of, indexed_name, name_of, suffix
from preheat._manifest import File, Snapshot
from preheat._origins import LocalOrigin, Origin, Source, hub_cache_file
from preheat._origins.bucket import BucketOrigin
from preheat._spans import Spans
from preheat._system.threads import parallel
from preheat._transfer import CallContext

_RESOLVING = PATIENCE + 1  # a refused connection is tried again for two seconds
_LOGIN = 10  # seconds more for a bucket: finding its login may run a program, or ask a cloud


class Diagnosis(msgspec.Struct, kw_only=True):
    """What `preheat doctor` says."""

    source: str | None
    settings: list[SettingInEffect]
    logins: list[Login]
    measured: Measurements
    cause: judgement.Cause
    advice: str
    seconds: float | None
    """About how long a pull into an empty cache would take."""
    problems: list[str]


def examine(core: CacheCore, source: Source | None) -> Diagnosis:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PreheatWarning)
        examination = _Examination(core, source)
        measured = examination.measure()
    verdict, seconds = judgement.judge(measured)
    warned = [" ".join(str(it.message).split()) for it in caught if it.category is PreheatWarning]
    found = judgement.problems(measured) + examination.problems + misspelt(core.settings)
    return Diagnosis(
        source=None if source is None else str(examination.source),
        settings=in_effect(core.settings, source),
        logins=logins(core.settings, source, examination.origin),
        measured=measured,
        cause=verdict.cause,
        advice=verdict.advice,
        seconds=seconds,
        problems=list(dict.fromkeys(found + warned)),
    )


class _Examination:
    """One run of the probes. What it learns of a source goes to a store in memory."""

    def __init__(self, core: CacheCore, source: Source | None) -> None:
        self.source, self.problems = source, list[str]()
        self._core, self._scratch = core, CacheCore.scratch(core.settings)
        self._scratch.takes_partial = False
        urls = () if core.settings.offline else core.settings.servers
        self._servers = Servers(urls, self._scratch.store, self._scratch.bases)
        self._network, self._call = NetworkProbe(), CallContext()
        self._survey: ServerSurvey | None = None
        self.origin: Origin | None = None
        if source and source.scheme != "preheat" and not core.is_offline(source):
            self.origin = self._scratch.origin(source)

    def measure(self) -> Measurements:
        core, source, model, files = self._core, self.source, None, list[File]()
        try:
            found = parallel(lambda ask: ask(), [self._ask_origin, self._ask_servers], 2)
        finally:
            self._call.cancel()
        snapshot, is_offline = found[0] or found[1], bool(source and core.is_offline(source))
        if source and is_offline:
            snapshot = next(core.catalog.snapshots(source), None)
        if source and snapshot:
            pinned = source.at(snapshot.revision)
            size = self._size(pinned, snapshot, weights := _weights(pinned, snapshot))
            if not is_offline or size.cached == size.size:  # all here, it has no problem
                self.source, model, files = pinned, size, weights
        if source and model is None and self.origin is None:
            self._network.origin = OriginProbe(host=source.name, error=self._why_unasked(source))
        if isinstance(self.origin, LocalOrigin) and files:
            disk = machine.probe_file(self.origin.path(files[0]))
        else:
            self._time_network(files)
            disk = machine.probe_cache(core.settings.path)
        return Measurements(
            model=model,
            is_local=isinstance(self.origin, LocalOrigin),
            max_size=core.settings.max_size,
            in_use=0 if core.budget is None else core.store.usage(),
            network=self._network,
            disk=disk,
            cpu=machine.probe_processor(files),
        )

    def _why_unasked(self, source: Source) -> str:
        if self._core.is_offline(source):
            return "PREHEAT_OFFLINE or HF_HUB_OFFLINE is set, so only what is cached loads."
        return f"No server in PREHEAT_SERVERS gives {source}."

    def _ask_origin(self) -> Snapshot | None:
        source, origin = self.source, self.origin
        if source is None or origin is None:
            return None

        def resolve() -> Snapshot:
            return self._scratch.resolve(source, origin, self._call, vouched=True).snapshot

        if source.scheme == "local":
            return resolve()
        self._network.origin = probe = OriginProbe(host=origin.host)
        return attempt(probe, resolve, _RESOLVING + _LOGIN * isinstance(origin, BucketOrigin))

    def _ask_servers(self) -> Snapshot | None:
        source, servers, settings = self.source, self._servers, self._core.settings
        if not (servers.serve(source) if source else settings.servers and not settings.offline):
            return None
        if source and self._core.is_offline(source):
            return None
        self._survey = ServerSurvey(self._core, servers, self._network)
        self._survey.check_access(source)
        probes, roster = self._network.servers, servers.fleet.roster
        if roster and not roster.members():
            self.problems.append(f"No member answers on the LAN. {roster.why_alone}")
        if source is None or all(probe.error for probe in probes):
            return None
        if snapshot := servers.cached_snapshot(source, few=True):
            return snapshot
        if any(probe.is_own or probe.error for probe in probes):
            return None  # the first would note the listing in this cache, and the other is told of
        try:  # a server may lack the way to the origin, or a login
            answer = servers.resolve(source, self._call, brief=True, alone=self.origin is None)
        except UsageError:
            raise
        except Error as error:
            self.problems.append(str(error))
            return None
        return answer.snapshot if isinstance(answer, Resolved) else None

    def _size(self, source: Source, snapshot: Snapshot, files: list[File]) -> ModelSize:
        with contextlib.closing(self._core.peek(snapshot)) as content:
            cached = sum(
                file.size
                if hub_cache_file(source, file)
                else content.state(file, checked=False).present.size
                for file in files
            )
        return ModelSize(sum(file.size for file in files), files[0].size, cached)

    def _time_network(self, files: list[File]) -> None:
        source, network, survey = self.source, self._network, self._survey
        if survey is not None:
            if source and files:
                survey.find_held(source, {file: Spans.first(file.size) for file in files})
                survey.try_compression()
            survey.time_rates()
        if source and files and self.origin and network.origin and not network.origin.error:
            is_needed = network.held < judgement.WARM
            time_origin(network.origin, self.origin, source.revision, files[0], rates=is_needed)


def _weights(source: Source, snapshot: Snapshot) -> list[File]:
    """The largest first. An index is not read: its shards are known by their names."""
    files, paths = {file.path: file for file in snapshot.files if file.size}, set[str]()
    for choice in components(choose(source, snapshot)):
        paths.update(choice.weights, choice.plain)
        if choice.index:
            whole = indexed_name(choice.index) or "shards.bin"
            folder = folder_of(choice.index)
            beside = [it for it in files if (folder_of(it), suffix(it)) == (folder, suffix(whole))]
            shards = [it for it in beside if re.sub(r"-\d+-of-\d+", "", name_of(it)) == whole]
            paths.update({*shards} - {*choice.unindexed} or beside)
    found = [files[path] for path in sorted(paths) if path in files] or list(files.values())
    if not found:
        raise UsageError(f"{source} has only empty files.")
    return sorted(found, key=lambda file: -file.size)
