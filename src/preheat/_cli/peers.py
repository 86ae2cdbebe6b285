"""`preheat peers`."""

import msgspec

from preheat._cache import Cache, core_of
from preheat._cli import options
from preheat._cli.output import counted, layers_held, say_json, say_table, short_revision, tell
from preheat._errors import Error, UsageError
from preheat._origins.group import LAN
from preheat._origins.server import Server
from preheat._system.settings import setting
from preheat._system.threads import parallel
from preheat._units import format_size

_AT_ONCE = 32


class PeerModel(msgspec.Struct):
    """What a peer has of one model."""

    source: str
    revision: str
    size: int
    layers: list[int]
    complete: bool


class _ModelsReply(msgspec.Struct):
    """A server's reply to `/v1/models`."""

    models: list[PeerModel]


class PeerReport(msgspec.Struct):
    """One peer, and what it has."""

    name: str
    address: str
    local: bool
    models: list[PeerModel]
    error: str | None


def peers(json: options.Json = False) -> None:
    """List the servers in PREHEAT_SERVERS, or else the LAN's members, and what each has."""
    core = core_of(Cache(servers=setting("PREHEAT_SERVERS") or LAN))
    if core.settings.offline:
        raise UsageError("PREHEAT_OFFLINE is set, so no peer may be asked. Unset it.")
    fleet = core.servers.fleet
    if fleet.roster is not None:
        fleet.roster.look(core.store.records, patient=True)
    servers = [watch.server for watch in fleet.up(quiet=True, insist=fleet.roster is None)]
    reports = parallel(_report, servers + fleet.down(), _AT_ONCE)
    reports.sort(key=lambda it: (not it.local, it.name, it.address))
    if json:
        say_json(reports)
    elif reports:
        heads = ("PEER AND MODELS", "REVISION", "SIZE", "LAYERS")
        say_table(heads, (row for it in reports for row in _rows(it)), right="SIZE")
    for report in reports:
        if report.error and not json:
            tell(f"warning: {report.name}: {report.error}")
    answered = [it for it in reports if it.error is None]
    is_alone = fleet.roster is not None and all(it.local for it in reports)
    why = f" None is on another machine. {fleet.roster.why_alone}" if fleet.roster else ""
    tell(f"{counted(len(answered), 'peer')} answered.{why * is_alone}")


def _report(server: Server) -> PeerReport:
    report = PeerReport(server.name, server.host, server.is_local, [], None)
    try:
        response = server.request("GET", "models", {}, what="its models")
        report.models = server.decode(response, msgspec.json.Decoder(_ModelsReply).decode).models
    except Error as error:
        report.error = str(error)
    return report


def _rows(report: PeerReport) -> list[tuple[str, ...]]:
    """A heading, and the peer's models under it."""
    rows: list[tuple[str, ...]] = [
        (
            f"  {model.source}",
            short_revision(model.revision),
            format_size(model.size),
            layers_held(model.layers, complete=model.complete),
        )
        for model in report.models
    ]
    heading = f"{report.name}{' (this machine)' * report.local}  {report.address}"
    return [(heading,), *(rows or [("  (no answer)" if report.error else "  (nothing)",)])]
