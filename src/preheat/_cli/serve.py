"""`preheat serve`."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from preheat._cache import Cache, core_of
from preheat._cache.servers.roster import starting
from preheat._cli.output import say
from preheat._errors import Error, warn
from preheat._http.urls import place_of
from preheat._origins.group import LAN
from preheat._origins.server import DEFAULT_PORT
from preheat._system.threads import spawn
from preheat._units import format_size

if TYPE_CHECKING:
    from preheat._plans.plan import Plan
    from preheat._server.service import Service


def _option(metavar: str, text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=metavar, help=text, show_default=False)
    return option


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    alias: Annotated[
        list[str] | None, _option("NAME=PREFIX", "Serve a bucket's folders as NAME/FOLDER.")
    ] = None,
    allow: Annotated[
        list[str] | None, _option("PREFIX", "Fetch from under this URL too, besides the hub.")
    ] = None,
    public: Annotated[
        list[str] | None, _option("PATTERN", "Give these sources to anyone, with no token.")
    ] = None,
    peers: Annotated[
        str, _option("URLS", "The swarm's other servers, with commas, or `lan` to find them.")
    ] = "",
    limit_rate: Annotated[
        str | None, _option("SIZE", "The most to read from origins in a second, such as 5MB.")
    ] = None,
    cert: Annotated[Path | None, _option("FILE", "Serve HTTPS with this PEM certificate.")] = None,
    key: Annotated[Path | None, _option("FILE", "The certificate's key.")] = None,
    plan: Annotated[Path | None, _option("PLAN.yaml", "Preload this in the background.")] = None,
    log_format: Annotated[
        str, _option("plain|json", "The form of the log on stderr. Or PREHEAT_LOG_FORMAT.")
    ] = "",
) -> None:
    """Share this cache over HTTP, with Preheat and with any client of the hub."""
    if not all(map(importlib.util.find_spec, ("aiohttp", "prometheus_client"))):
        raise Error("The server needs more packages. Run: pip install 'preheat[server]'")
    from preheat._server.options import ServerOptions

    options = ServerOptions.read(
        host=host,
        port=port,
        alias=alias or (),
        allow=allow or (),
        public=public or (),
        peers=peers,
        limit_rate=limit_rate,
        cert=cert,
        key=key,
        log_format=log_format,
    )
    wishes = None
    if plan is not None:
        from preheat._plans.planfile import read_plan

        wishes = read_plan(plan)

    def on_ready(service: "Service", url: str) -> None:
        if LAN in options.peers and (place := place_of(url)):
            from preheat._server.membership import Membership

            leaving.callback(Membership(service, place.port).stop)
        startup.close()
        if not options.logs_json:  # a container's two streams are read as one
            _print_banner(service, url)
        if wishes is not None:
            spawn(lambda: _preload(service, wishes), "plan")

    with contextlib.ExitStack() as leaving, contextlib.ExitStack() as startup:
        if LAN in options.peers:  # before the slow imports
            startup.enter_context(starting(core_of(Cache(servers=())).store.records))
        from preheat._server import app

        app.serve(options, on_ready)


def _print_banner(service: "Service", url: str) -> None:
    settings = service.core.settings
    budget = f"at most {format_size(settings.max_size)}" if settings.max_size else "no budget"
    say(f"Serving on {url} from {settings.path} ({budget}).")
    say("\nOn a client, for any program that downloads from the hub:")
    say(f"  export HF_ENDPOINT={url}")
    if service.options.token:
        say('  export HF_TOKEN="$PREHEAT_TOKEN"')
    say("and for Preheat:")
    say(f"  export PREHEAT_SERVERS={LAN if LAN in service.options.peers else url}")
    if service.options.token:
        say("with PREHEAT_TOKEN set there as it is here.")
    sys.stdout.flush()


def _preload(service: "Service", plan: "Plan") -> None:
    from preheat._plans.runner import ModelOutcome, PlanRound
    from preheat._server.log import log_preload
    from preheat._transfer import CallContext, Priority

    def each(outcome: ModelOutcome, _: object) -> None:
        log_preload(outcome.source, outcome.status, outcome.fetched, outcome.error)

    run = PlanRound(service.core, CallContext(priority=Priority.BACKGROUND))
    try:
        run.carry_out(plan, from_server=False, each=each)
    except Error as error:
        warn(f"The plan was not carried out. {error}")
