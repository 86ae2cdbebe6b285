"""A repo's GGUF files as a model of ollama's: which files a tag means, and the layers they make."""

import asyncio
import hashlib
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from preheat._errors import FormatError, UsageError, warn
from preheat._formats import families, gguf, parse_json
from preheat._formats.families import Family
from preheat._formats.gguf_parts import FileRun, join_parts
from preheat._formats.listing import Listing
from preheat._formats.names import join, name_of
from preheat._manifest import File
from preheat._server.chat_template import chat_format
from preheat._server.service import Service
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import in_thread
from preheat._units import shown

_TEXTS = ("template", "system", "params")  # files that a repo may have for ollama, as on the hub
_LONGEST_TEXT = 1 << 20
_MOST_LISTED = 40
_PROJECTOR_TYPES = ("F16", "BF16", "Q8_0", "F32")  # the best supported first
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class OllamaFiles(NamedTuple):
    """The paths that make up one model."""

    weights: tuple[str, ...]
    projector: tuple[str, ...]
    texts: dict[str, str]
    """By kind of layer."""
    quantisation: str


class OllamaLayer(msgspec.Struct, frozen=True):
    """One blob of a model, and where its bytes are."""

    kind: str
    digest: str
    revision: str
    runs: list[bytes | FileRun]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))


def choose_files(paths: Iterable[str], tag: str, repo: str) -> OllamaFiles:
    """A tag is a quantisation or a file's name, in any letter case, or `latest`."""
    listing = Listing(list(paths))
    ggufs = [family for family in families.group(listing.files) if family.suffix == ".gguf"]
    if not (models := families.models_among(ggufs)):
        raise UsageError(f"{repo} has no GGUF model, and ollama pulls nothing else.")
    if tag.lower() == "latest":
        best = min(map(_preference, models))
        found = [family for family in models if _preference(family) == best]
    else:
        found = [it for it in ggufs if tag.lower() in (name_of(f).lower() for f in it.files)]
        found = found or families.matching(models, tag, "")
    if len(found := families.best(found) if found else []) != 1:
        variants = [family.variant.upper() for family in models]
        tags = sorted(
            it.variant
            if it.variant and variants.count(it.variant.upper()) == 1
            else name_of(it.first)
            for it in found or models
        )
        raise UsageError(
            f"{repo} has {'several models' if found else 'no model'} for the tag {shown(tag)}. "
            f"Use one of these: {', '.join(tags[:_MOST_LISTED])}"
        )
    model, texts = found[0], dict[str, str]()
    for folder in ("", model.folder):
        texts |= {kind: path for kind in _TEXTS if (path := join(folder, kind)) in listing.files}
    projectors = [it for it in ggufs if it.is_projector and it.folder in ("", model.folder)]
    projector = min(projectors, key=lambda it: _unlikeness(it, model), default=None)
    parts = families.whole(projector) if projector else ()
    return OllamaFiles(families.whole(model), parts, texts, model.variant.upper())


def _preference(family: Family) -> tuple[object, ...]:
    """Q4_K_M, as on the hub. Else the fewest bits from 4 up, and else the most."""
    variant = family.variant.upper()
    bits = int(found[0]) if (found := re.search(r"\d+", variant)) else 16
    return variant != "Q4_K_M", bits < 4, abs(bits - 4), not variant.startswith("Q"), variant


def _unlikeness(projector: Family, model: Family) -> tuple[object, ...]:
    """Where a repo has several models, each one's projector is named after it."""
    own = re.sub(r"[-_.]?mmproj[-_.]?", "", projector.label.lower())
    stem = model.label.lower().removesuffix(model.variant.lower())
    variant = projector.variant.upper()
    rank = _PROJECTOR_TYPES.index(variant) if variant in _PROJECTOR_TYPES else math.inf
    shared = next((at for at, letter in enumerate(stem) if own[at : at + 1] != letter), len(stem))
    return projector.folder != model.folder, -shared, rank, own


class LayerBuilder:
    """Makes a model's layers, from confirmed bytes: ollama can only check them against this."""

    def __init__(self, service: Service, served: ServedSnapshot) -> None:
        self._service, self._served = service, served

    async def build(self, files: OllamaFiles) -> list[OllamaLayer]:
        """The last is the config."""
        texts = {kind: await self._text(path) for kind, path in files.texts.items()}
        params = parse_json(files.texts["params"], texts["params"]) if "params" in texts else {}
        if not isinstance(params, dict):
            raise FormatError(f"{files.texts['params']} has to hold a JSON object, for ollama.")
        model, parts = await self._weights("model", files.weights)
        layers = [model]
        if files.projector:
            layers.append((await self._weights("projector", files.projector))[0])
        metadata = parts[0].header.metadata or {}
        own: dict[str, object] = {
            name: round(value, 6)
            for key, name in _SAMPLING.items()
            if isinstance(value := metadata.get(f"general.sampling.{key}"), int | float)
        }
        jinja = metadata.get("tokenizer.chat_template")
        if "template" not in texts and isinstance(jinja, str):
            bos, eos = (gguf.token_text(parts[0], role) for role in ("bos", "eos"))
            adds_bos = metadata.get("tokenizer.ggml.add_bos_token") is not False
            chat = await in_thread(lambda: chat_format(jinja, bos=bos, eos=eos, adds_bos=adds_bos))
            if chat is None:
                warn(
                    f"The chat template in {shown(files.weights[0])} of {self._served.source.repo} "
                    "cannot be put in ollama's form. Give it a TEMPLATE, with `ollama create`."
                )
            else:
                texts["template"] = chat.template.encode()
                own |= {"stop": [chat.stop]} if chat.stop else {}
        texts["params"] = msgspec.json.encode(own | params) if own or params else b""
        layers += [await self._layer(kind, [texts[kind]]) for kind in _TEXTS if texts.get(kind)]
        config = _config(parts, files.quantisation, layers)
        return [*layers, await self._layer("config", [msgspec.json.encode(config)])]

    async def _weights(
        self, kind: str, paths: tuple[str, ...]
    ) -> tuple[OllamaLayer, list[gguf.ParsedGguf]]:
        files = [self._served.files[path] for path in paths]
        parts = {file.path: await self._parse(file) for file in files}
        if len(files) > 1:
            layer = await self._layer(kind, await in_thread(lambda: join_parts(parts)))
        else:
            known = await in_thread(lambda: self._service.learner.true_hash(self._served, files[0]))
            layer = await self._layer(kind, [FileRun(paths[0], 0, files[0].size)], known)
        return layer, list(parts.values())

    async def _layer(self, kind: str, runs: list[bytes | FileRun], known: str = "") -> OllamaLayer:
        if len(known) != 64:
            hasher, served = hashlib.sha256(), self._served
            for run in runs:
                if isinstance(run, bytes):
                    hasher.update(run)
                else:
                    file, span = served.files[run.path], (run.start, run.end)
                    await self._service.prover.read(served, file, span, hasher.update)
            known = hasher.hexdigest()
        return OllamaLayer(kind, f"sha256:{known}", self._served.snapshot.revision, runs)

    async def _parse(self, file: File) -> gguf.ParsedGguf:
        loop, head = asyncio.get_running_loop(), bytearray()

        def need(count: int) -> bytes:
            if count > len(head):
                more = self._service.prover.read(
                    self._served, file, (len(head), count), head.extend
                )
                asyncio.run_coroutine_threadsafe(more, loop).result()
            return bytes(head)

        return await in_thread(lambda: gguf.parse(file.path, file.size, need))

    async def _text(self, path: str) -> bytes:
        file, data = self._served.files[path], bytearray()
        if file.size > _LONGEST_TEXT:
            raise FormatError(f"{path} may have {_LONGEST_TEXT:,} bytes at most, for ollama.")
        if file.size:
            await self._service.prover.read(self._served, file, (0, file.size), data.extend)
        return bytes(data)


def _config(
    parts: list[gguf.ParsedGguf], quantisation: str, layers: list[OllamaLayer]
) -> dict[str, Any]:
    family = str((parts[0].header.metadata or {}).get("general.architecture", ""))
    count = sum(math.prod(tensor.shape) for part in parts for tensor in part.header.tensors)
    return {
        "model_format": "gguf",
        "model_family": family,
        "model_families": [family],
        "model_type": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "file_type": quantisation or "unknown",
        "architecture": "amd64",
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in layers]},
    }
