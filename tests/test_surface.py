"""What programs may rely on. `surface.txt` pins it: a released line may never change or go."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path
from unittest import mock

import typer.main

import preheat
import preheat.integrations
from preheat._cli import COMMANDS, build
from preheat._server.app import App
from tests.support import docs, models
from tests.support.scene import REPO, SOURCE

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def call(name, function):
    """A line for each parameter, so that a new option adds a line and changes none."""
    yield f"python {name}"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "" if parameter.kind >= parameter.KEYWORD_ONLY else f"{position}: "
        yield f"python {name}({place}{parameter.replace(annotation=parameter.empty)})"


def members(name, thing):
    if not inspect.isclass(thing):
        yield from call(name, thing)
    elif issubclass(thing, Exception):
        yield f"python {name} is {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        is_made_by_users = name.endswith(("Cache", "Pool", "MemoryStore"))
        yield from call(name, thing) if is_made_by_users else [f"python {name}"]
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        for member in {*dir(thing), *(field.name for field in fields)}:
            if not member.startswith("_") and not hasattr(tuple, member):
                value = getattr(thing, member, None)
                full = f"{name}.{member}"
                yield from call(full, value) if inspect.isfunction(value) else [f"python {full}"]


def python():
    found = pkgutil.iter_modules(preheat.integrations.__path__)
    names = [f"preheat.integrations.{it.name}" for it in found if not it.name.startswith("_")]
    for module in map(importlib.import_module, ["preheat", *names]):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))


def commands(name="preheat", command=None):
    command = command or typer.main.get_command(build(list(COMMANDS)))
    yield f"command {name}"
    flags = (flag for parameter in command.params for flag in parameter.opts)
    yield from (f"command {name} {flag}" for flag in flags if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def texts(pattern):
    return "".join(path.read_text() for path in sorted((docs.ROOT / "src").rglob(pattern)))


def others():
    source = texts("*.py")
    yield from (f"setting {name}" for name in re.findall(r'"(PREHEAT_[A-Z_]+)"', source))
    yield from (
        f"browser {n}" for n in re.findall(r"^export .*?(\w+) ?(?:\(|extends)", texts("*.js"), re.M)
    )
    for route in App(mock.Mock()).web.router.routes():
        yield f"route {route.method} {route.resource.canonical}"


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(("dtypes", "damaged")):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")


def json_keys(cli):
    for arguments in (
        ["pull", SOURCE, "--layers", "0"],
        ["inspect", SOURCE, "--layers", "0"],
        ["profile", SOURCE],
        ["preload", SOURCE],
        ["simulate", "--max-size", "1GB"],
        ["ls"],
        ["verify"],
        ["rm", SOURCE, "--yes"],
    ):
        result = json.loads(cli(*arguments, "--json", check=True).stdout)
        yield from keys(result, f"json {arguments[0]} ")


def test_the_public_surface_is_the_pinned_one(hub, cli, tmp_path):
    hub.add(REPO, models.llama())
    surface = sorted({*python(), *commands(), *others(), *json_keys(cli)})
    now = tmp_path / "surface.txt"
    now.write_text("\n".join(surface) + "\n")
    assert [line for line in PINNED if line not in surface] == [], "this breaks a release"
    assert surface == PINNED, f"if all of this is meant to be public for good, copy {now}"


def test_no_other_name_looks_public():
    names = {name for name in vars(preheat) if not name.startswith("_")}
    assert names - {"integrations", "TYPE_CHECKING"} == set(preheat.__all__) - {"Pool"}
