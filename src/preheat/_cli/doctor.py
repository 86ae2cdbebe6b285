"""`preheat doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from preheat._cache import core_of
from preheat._cli import options
from preheat._cli.output import counted, say, say_json, say_wrapped
from preheat._origins import parse_source
from preheat._units import format_age, format_size

if TYPE_CHECKING:
    from preheat._diagnosis.doctor import Diagnosis
    from preheat._diagnosis.measurements import HostProbe, Measurements, RateSample


def doctor(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[SOURCE]", help="A model. Without one, no origin is asked."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Say what would bound a cold start here, what is set, and what to change.

    It reads at most 64 MB from the origin, and keeps nothing. Exits 1 if it finds a problem.
    """
    from preheat._diagnosis.doctor import examine

    parsed = None if source is None else parse_source(source)
    found = examine(core_of(), parsed)
    (say_json if json else _say)(found)
    raise typer.Exit(1 if found.problems else 0)


def say_verdict(cause: str, advice: str, problems: list[str]) -> None:
    for problem in problems:
        say_wrapped(problem, "Problem: ")
        say()
    say(f"Bottleneck: {cause}")
    say_wrapped(advice, "  ")


def _say(found: "Diagnosis") -> None:
    say("Settings, from the environment unless it says default")
    width = max(len(it.name) for it in found.settings)
    for it in found.settings:
        say_wrapped(it.value + " (default)" * it.is_default, f"  {it.name:{width}}  ")
    if found.logins:
        say("\nLogins")
    for login in found.logins:
        say_wrapped(f"from {login.found_in}" if login.found_in else "none", f"  {login.to}: ")
    say()
    say_wrapped(f"Measured for {found.source}" if found.source else "Measured")
    for name, text in _measured(found.measured):
        say_wrapped(text, f"  {name:8}")
    say()
    advice = found.advice
    if found.seconds is not None:
        least = f"{found.seconds:.1f} s" if found.seconds < 120 else format_age(found.seconds)
        advice += f" A cold start takes about {least}."
    say_verdict(found.cause, advice, found.problems)


def _measured(measured: "Measurements") -> Iterator[tuple[str, str]]:
    network, disk, cpu = measured.network, measured.disk, measured.cpu
    if model := measured.model:
        here = f", of which {format_size(model.cached)} is here already" * bool(model.cached)
        yield "model", f"{format_size(model.size)} of weights{here}"
    if network.origin:
        yield "origin", _host(network.origin)
    for server in network.servers:
        has = "serves this cache" if server.is_own else f"has {server.held:.0%} of it" * bool(model)
        yield "server", _host(server, has)
    if network.together:
        yield "", f"{_rate(network.together)} from several at once"
    if network.compressed < 1:
        yield "", f"weights cross the link at {network.compressed:.0%} of their size"
    verb = "reads" if measured.is_local else "writes"
    speed = f"{verb} {format_size(disk.rate)}/s" if disk.rate else "not timed"
    yield "disk", speed + ("" if disk.free is None else f", {format_size(disk.free)} free")
    one_file = f", and one file at {format_size(cpu.file_rate)}/s" if cpu.file_rate else ""
    yield (
        "cpu",
        f"{counted(cpu.cores, 'core')}: {format_size(cpu.rate)}/s copied and hashed{one_file}",
    )


def _host(probe: "HostProbe", has: str = "") -> str:
    facts = [] if probe.latency is None else [f"answers in {1000 * probe.latency:,.0f} ms"]
    facts += ["fails" if probe.error else has]
    facts += (f"{_rate(it)} on {counted(it.connections, 'connection')}" for it in probe.samples)
    return f"{probe.host} {', '.join(filter(None, facts))}"


def _rate(sample: "RateSample") -> str:
    return f"{'at least ' * sample.at_least}{format_size(sample.rate)}/s"
