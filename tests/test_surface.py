"""What programs may rely on. `surface.txt` pins it: a released line may never change or go."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode

import safetensors.numpy
import typer.main

import preheat
import preheat.integrations
from preheat._cli import COMMANDS, build
from preheat._manifest import File, Manifest
from preheat._server.app import App
from tests.cli.conftest import _brief_probes, run
from tests.llama.models import write_model
from tests.support import docs, models
from tests.support.preheat_server import PreheatServer
from tests.support.scene import REPO, SOURCE, stack, until

__all__ = ["_brief_probes", "run"]

BIG, GGUF = "hf://org/big", "hf://org/gguf"
PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()
PROTOCOLS = ("__await__", "__enter__", "__getitem__")


def call(name, function):
    """A line for each parameter, so that a new option adds a line and changes none."""
    yield f"python {name}"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "" if parameter.kind >= parameter.KEYWORD_ONLY else f"{position}: "
        yield f"python {name}({place}{parameter.replace(annotation=parameter.empty)})"


def attributes(tree):
    """The public names that a class's methods assign to `self`."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    stored = (ast.unparse(node) for node in nodes if isinstance(node.ctx, ast.Store))
    return {found[1] for text in stored if (found := re.fullmatch(r"self\.([a-z]\w*)", text))}


def members(name, thing):
    if not inspect.isclass(thing):
        yield from call(name, thing)
    elif issubclass(thing, Exception):
        yield f"python {name} is {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        is_made_by_users = name.endswith(("Cache", "Pool", "MemoryStore"))
        yield from call(name, thing) if is_made_by_users else [f"python {name}"]
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        assigned = attributes(ast.parse(inspect.getsource(thing)))
        for member in {*dir(thing), *assigned, *(field.name for field in fields)}:
            if member in PROTOCOLS or not (member.startswith("_") or hasattr(tuple, member)):
                value = getattr(thing, member, None)
                full = f"{name}.{member}"
                yield from call(full, value) if inspect.isfunction(value) else [f"python {full}"]


def python():
    found = pkgutil.iter_modules(preheat.integrations.__path__)
    names = [f"preheat.integrations.{it.name}" for it in found if not it.name.startswith("_")]
    for module in map(importlib.import_module, ["preheat", *names]):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))


def results():
    """Objects whose classes have no public name."""
    yield from members("preheat.Pool.stats()", type(preheat.Pool("1MB", framework="numpy").stats()))
    with preheat.open(SOURCE, "numpy") as model:
        yield from members("preheat.Model.get_slice()", type(model.get_slice(model.keys()[0])))


def mlx_stage():
    """From its source, since MLX is not on every machine."""
    name, module = "python preheat.integrations.mlx.load(stage)", ast.parse(texts("_mlx_stage.py"))
    [stage] = (node for node in module.body if getattr(node, "name", "") == "ModelStage")
    yield from (f"{name}.{attribute}" for attribute in attributes(stage))
    for method in stage.body:
        if isinstance(method, ast.FunctionDef) and re.match(r"[a-z]|__call__", method.name):
            yield f"{name}.{method.name}"
            for position, parameter in enumerate(method.args.args[1:]):
                yield f"{name}.{method.name}({position}: {parameter.arg})"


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
            inner = f"{path}.{'NAME' if path.endswith('tensors') else key}"
            yield inner
            yield from keys(item, inner)


def json_keys(run, folder, nowhere):
    """Each command runs where none of its lists is empty, so that their items' keys show."""
    trace, local = folder / "trace.csv", models.write(models.llama(), folder / "local")
    trace.write_text("time,model\n" + "".join(f"{i},m{i % 3}\n" for i in range(1100)))
    for name, *arguments in (
        ["pull", SOURCE, "--layers", "0"],
        ["inspect", SOURCE, "--layers", "0"],
        ["doctor", SOURCE],
        ["profile", SOURCE],
        ["preload", SOURCE],
        ["simulate", "--max-size", "1GB"],
        ["simulate", trace, "--max-size", "2"],
        ["simulate", trace],
        ["ls"],
        ["verify"],
        ["pin", SOURCE],
        ["unpin", SOURCE],
        ["export", SOURCE, folder / "exported"],
        ["split", SOURCE, folder / "split"],
        ["rm", SOURCE, "--yes"],
        ["import", local, "--as", "hf://org/imported"],
        ["pull", GGUF],
        ["prune", "--max-size", "0"],
        ["pull", BIG, "--layers", "0:"],
        ["prune", "--max-size", "3MB"],
        ["push", local, folder / "pushed"],
        ["ls --remote", folder / "pushed"],
        ["hash", local],
        ["hash --list", local],
        ["llama run", GGUF, "--dry-run", "--rpc", nowhere.removeprefix("http://")],
        ["llama seed", GGUF],
        ["llama ls"],
        ["llama verify"],
        ["llama prune", "--max-size", "0", "--dry-run"],
        ["llama rm", GGUF],
    ):
        yield from keys(run(*name.split(), *arguments, "--json").json, f"json {name} ")


def reply_keys(server):
    found = []

    def ask(route, *, at=None, body=None, json=None, **query):
        method, path = route.split()
        url = f"{at or path}?{urlencode(query)}"

        def answer():
            reply = server.request(method, url, token="write", body=body, json=json)
            return reply.status != 202 and reply

        reply = until(answer)
        assert (reply.status >= 400) == (at == "/v1/preloads/none"), reply.data
        found.extend(keys(reply.json(), f"reply {route if reply.status < 400 else 'error'} "))
        return reply.json()

    ask("GET /healthz")
    ask("GET /v1/snapshot", source=SOURCE)
    ask("GET /v1/manifest", source=SOURCE, path="model.safetensors")
    assert server.get(f"/v1/layer?source={SOURCE}&layer=0", token="write").status == 200
    ask("GET /v1/models")
    ask("GET /v1/demand")
    ask("GET /v1/sent", source=SOURCE, key="0" * 32)
    job = ask("POST /v1/preloads", json={"source": SOURCE})["id"]
    ask("GET /v1/preloads/{id}", at=f"/v1/preloads/{job}")
    ask("DELETE /v1/preloads/{id}", at=f"/v1/preloads/{job}")
    ask("GET /v1/preloads/{id}", at="/v1/preloads/none")
    first, second = (safetensors.numpy.save(dict([item])) for item in stack(2, 8).items())
    staged = ask("PUT /v1/uploads", path="model.safetensors", body=first)
    ask("POST /v1/models", json={"source": "preheat://team/own", "files": [staged]})
    ask("POST /v1/missing", json={"source": "preheat://team/own", "files": [staged]})
    ask("GET /v1/revisions", source="preheat://team/own")
    ask("PUT /v1/layer", source="preheat://team/own", layer=1, body=second)
    ask("DELETE /v1/models", source="preheat://team/own")
    # These leave out a key whose value is not known.
    for path, kind in (("snapshot .snapshot.files[]", File), ("manifest ", Manifest)):
        found += (f"reply GET /v1/{path}.{key}" for key in kind.__struct_encode_fields__)
    return found


def test_the_public_surface_is_the_pinned_one(hub, run, nowhere, tmp_path, monkeypatch):
    hub.add(REPO, models.llama())
    hub.add(BIG.removeprefix("hf://"), models.checkpoint(stack()))
    hub.add(GGUF.removeprefix("hf://"), write_model(tmp_path / "gguf", layers=1).parent)
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "worker"))
    with PreheatServer(tmp_path / "server", env={"PREHEAT_WRITE_TOKEN": "write"}) as server:
        lines = {*reply_keys(server), *json_keys(run, tmp_path, nowhere)}
    surface = sorted({*lines, *python(), *results(), *mlx_stage(), *commands(), *others()})
    now = tmp_path / "surface.txt"
    now.write_text("\n".join(surface) + "\n")
    assert [line for line in PINNED if line not in surface] == [], "this breaks a release"
    assert surface == PINNED, f"if all of this is meant to be public for good, copy {now}"


def test_no_other_name_looks_public():
    names = {name for name in vars(preheat) if not name.startswith("_")}
    assert names - {"integrations", "TYPE_CHECKING"} == set(preheat.__all__) - {"Pool"}
