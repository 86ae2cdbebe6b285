"""The status page, which has no script and escapes every name, and the list of members."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from html import escape

from aiohttp import web

import preheat
from preheat._cache import inventory
from preheat._cache.servers.roster import MembersReply, Roster
from preheat._manifest import File, Snapshot
from preheat._model import OUTSIDE
from preheat._origins import Source
from preheat._origins.group import LAN
from preheat._server.metrics import Metrics
from preheat._server.replies import Refusal, json_reply
from preheat._server.service import Service
from preheat._server.threads import in_thread
from preheat._spans import Spans
from preheat._transfer import unwritten_bytes
from preheat._units import format_age, format_ranges, format_size, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_MOST_ROWS, _MOST_CELLS, _CELLS = 200, 256, 48
_DISK = ("it keeps up", "served from memory meanwhile")
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #777f88; --on: #e2622b }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.05rem; margin: 2rem 0 .4rem }
small, th, dt, p { color: var(--dim); font-weight: 400; font-size: .85rem }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)); gap: .8rem }
dl div { border: 1px solid var(--line); border-radius: 8px; padding: .7rem .9rem }
dd { margin: 0; font-size: 1.5rem } dd small { display: block }
table { width: 100%; border-collapse: collapse }
th, td { text-align: left; padding: .5rem .9rem .5rem 0; border-bottom: 1px solid var(--line) }
td { white-space: nowrap } td:first-child { white-space: normal; overflow-wrap: anywhere }
.bar { display: flex; gap: 1px; width: 18rem; max-width: 30vw; height: .7rem; margin-top: .3rem }
.bar i { flex: 1; background: var(--line) } .bar .on { background: var(--on) }
td .bar + small { display: block; max-width: 18rem; white-space: normal; overflow-wrap: anywhere }
@media (max-width: 40rem) {
  td { white-space: normal; font-size: .85rem } td:first-child { min-width: 7rem }
  .bar { max-width: 20vw } dl { grid-template-columns: 1fr 1fr }
}
"""


async def page(service: Service, request: web.Request) -> web.Response:
    access = service.access
    trusted = access.is_trusted(request, basic=True)
    if not trusted and (service.options.token or not service.options.public):
        raise access.denial('Basic realm="Preheat: any name, and the token as the password"')
    text = await in_thread(lambda: _render(service, trusted=trusted))
    headers = {"Content-Security-Policy": _POLICY}
    return web.Response(text=text, content_type="text/html", headers=headers)


async def members(service: Service, request: web.Request) -> web.Response:
    """Those that it knows of, but for any that it has found not to answer."""
    if not service.access.is_trusted(request):
        raise service.access.denial()
    if LAN not in service.options.peers:
        raise Refusal(404, f"This server was not started with --peers {LAN}.", "not_found")

    def reply() -> MembersReply:
        roster = Roster.shared(service.options.token)
        down = {server.url for server in service.core.peers.fleet.down()}
        found = [it.announcement for it in roster.members() if it.url not in down]
        is_alone = all(it.id == service.core.id for it in found)
        return MembersReply([it.signed(roster.key) for it in found], roster.why_alone * is_alone)

    return json_reply(await in_thread(reply))


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _render(service: Service, *, trusted: bool) -> str:
    core, metrics = service.core, service.metrics
    models = service.models(trusted=trusted)
    pairs = list(zip(models, inventory.describe(core, models), strict=True))
    pairs.sort(key=lambda pair: -pair[1].last_used)
    transfers = [
        _transfer(service, source, file)
        for source, file in sorted(service.transfers(), key=lambda pair: pair[1].path)
        if trusted or service.access.is_public(source)
    ]
    budget = f"of {format_size(core.budget.max_size)}" if core.budget else "no budget"
    evicted = format_size(core.budget.evicted if core.budget else 0)
    meter, unwritten = core.meter, unwritten_bytes()
    cards = [
        ("Hit rate, by bytes", *_rate(metrics.served, format_size, "served")),
        ("Hit rate, by requests", *_rate(metrics.requests, "{:,}".format, "requests")),
        ("From origins", format_size(meter.from_origins), "since the server started"),
        ("Cache", format_size(core.store.usage()), f"{budget}, {evicted} evicted"),
        _coding("Sent compressed", metrics, "compression"),
        _coding("Sent as deltas", metrics, "delta"),
        ("Waiting for the disk", format_size(unwritten), _DISK[bool(unwritten)]),
    ]
    if service.options.peers:
        wire, given = format_size(meter.from_peers_wire), format_size(metrics.pieces_sent)
        caption = f"{wire} on the wire<br>{given} given out"
        cards.append(("From members", format_size(meter.from_peers), caption))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Preheat</title>'
        '<meta name="viewport" content="width=device-width"><meta http-equiv="refresh" content="5">'
        f"<style>{_STYLE}</style><h1>Preheat <small>{preheat.__version__}</small></h1><dl>"
        + "".join(f"<div><dt>{a}</dt><dd>{b}<small>{c}</small></dd></div>" for a, b, c in cards)
        + "</dl><h2>Transfers</h2>"
        + _table(("File", "Cached"), transfers, "Nothing is being fetched.")
        + (_members(service) if trusted and service.options.peers else "")
        + "<h2>Models</h2>"
        + _table(
            ("Source", "Layers here", "Size", "Last used"),
            (_model(*pair) for pair in pairs[:_MOST_ROWS]),
            "Nothing is cached yet.",
        )
        + f"{_more(len(pairs))}</html>"
    )


def _members(service: Service) -> str:
    fleet, received = service.core.peers.fleet, Counter[str]()
    for server, size in service.core.meter.by_peer():
        received[server.last_id] += size
    servers = [watch.server for watch in fleet.up(quiet=True)] + fleet.down()
    servers = [server for server in servers if server.last_id != service.core.id]
    servers.sort(key=lambda server: (-received[server.last_id], server.name, server.host))
    rows = (
        (
            f"{_text(server.name)}<br><small>{_text(server.why)}</small>",
            _text(server.host),
            "up" if server.id else "down",
            format_size(received[server.last_id]),
        )
        for server in servers[:_MOST_ROWS]
    )
    is_lan = LAN in service.options.peers
    why = _text(Roster.shared(service.options.token).why_alone) if is_lan else ""
    heads = ("Member", "Address", "State", "Received from it")
    table = _table(heads, rows, f"No other member is known. {why}")
    return f"<h2>Members</h2>{table}{_more(len(servers))}"


def _coding(title: str, metrics: Metrics, coding: str) -> tuple[str, str, str]:
    raw, wire = metrics.coded[coding], metrics.wire[coding]
    caption = f"{format_size(wire)} on the wire, {wire / raw:.0%}" if raw else "none so far"
    return title, format_size(raw), caption


def _more(rows: int) -> str:
    return f"<p>And {rows - _MOST_ROWS:,} more.</p>" if rows > _MOST_ROWS else ""


def _rate(counts: Counter[str], show: Callable[[int], str], noun: str) -> tuple[str, str]:
    own = counts["hit"] + counts["miss"]
    relayed = f", and {show(counts['peer'])} from peers" if counts["peer"] else ""
    return f"{counts['hit'] / own:.0%}" if own else "&ndash;", f"{show(own)} {noun}{relayed}"


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]], empty: str) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    head = "".join(f"<th>{head}</th>" for head in heads)
    return f"<table><tr>{head}</tr>{body}</table>" if body else f"<p>{empty}</p>"


def _bar(cells: Iterable[bool], caption: str) -> str:
    marks = "".join('<i class="on"></i>' if cell else "<i></i>" for cell in cells)
    return f'<div class="bar">{marks}</div><small>{caption}</small>'


def _transfer(service: Service, source: Source, file: File) -> tuple[str, ...]:
    snapshot = Snapshot(source.name, source.revision, (file,))
    present = service.core.peek(snapshot).state(file).present
    for fetch in list(service.fetches.running):  # they have what a slow disk has not yet
        if fetch.file.key == file.key and fetch.view and not fetch.passing:
            present |= Spans(fetch.view.data.present.within(0, file.size))
    middles = ((2 * cell + 1) * file.size // (2 * _CELLS) for cell in range(_CELLS))
    caption = f"{format_size(present.size)} of {format_size(file.size)}"
    return (
        f"{_text(file.path)}<br><small>{_text(source.base)}</small>",
        _bar((present.covers(at, at + 1) for at in middles), caption),
    )


def _model(held: inventory.HeldModel, model: inventory.CachedModel) -> tuple[str, ...]:
    known = sorted((held.contents.layers.keys() | held.contents.unknown) - {OUTSIDE})
    here = set(model.layers)
    if known:
        caption = f"{len(here)} of {len(known)}" + (f" ({format_ranges(here)})" if here else "")
        layers = _bar((layer in here for layer in known[:_MOST_CELLS]), caption)
    else:
        layers = _bar([model.complete], "all of it" if model.complete else "in part")
    notes = _text(model.revision[:12]) + (", pinned" if model.pinned else "")
    return (
        f"{_text(model.source)}<br><small>{notes}</small>",
        layers,
        format_size(model.size),
        f"{format_age(time.time() - model.last_used)} ago",
    )
