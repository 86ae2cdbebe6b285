"""exo is in no registry. Set EXO_PYTHON to the Python of a checkout to run its own code too."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers

import preheat
from tests.files.conftest import run
from tests.integrations.common import SMOL
from tests.integrations.test_mlx import CONFIGS, SIZES, mlx_lm, mx, saved
from tests.server.helpers import serve
from tests.support import models, tools

__all__ = ["mlx_lm", "mx", "run", "serve"]

SOURCE, INDEX = "hf://org/tiny", "model.safetensors.index.json"
TOKENS = [5, 17, 101, 9]
EXO = os.environ.get("EXO_PYTHON")
NODE = Path(__file__).with_name("exo_node.py")
needs_exo = pytest.mark.skipif(not EXO, reason="EXO_PYTHON is not set")


@pytest.fixture
def pull(run, tmp_path, monkeypatch):
    """`pull(*flags)` is `preheat pull --exo` on the node `node`. Returns the folder."""

    def pull(*flags, source=SOURCE, node="node", code=0):
        monkeypatch.setenv("EXO_DEFAULT_MODELS_DIR", str(tmp_path / node))
        result = run("pull", source, "--exo", *flags, code=code)
        return result.err if code else Path(result.out.strip())

    return pull


def assert_complete(folder):
    """By exo's rule; and the files that it loads are those of the index."""
    [index] = [json.loads(path.read_text()) for path in folder.rglob("*.safetensors.index.json")]
    assert index["metadata"]["total_size"] > 0
    assert set(index["weight_map"].values()) == {p.name for p in folder.glob("model*.safetensors")}


def logits_on_each(mlx_lm, mx, nodes):
    """As exo runs a pipeline: each node has its layers, and all compute the logits."""
    loaded = [mlx_lm.utils.load_model(it, lazy=True, strict=False)[0] for it, _ in nodes]
    tokens = mx.array([TOKENS])
    hidden = loaded[0].model.embed_tokens(tokens)
    for model, (_, layers) in zip(loaded, nodes, strict=True):
        for number in layers:
            hidden = model.layers[number](hidden, mx.tri(len(TOKENS), dtype=mx.bool_))
    for model in loaded:
        model.model.layers[:] = [Gives(hidden)]
    return [np.array(model(tokens).astype(mx.float32)) for model in loaded]


class Gives:
    use_sliding = False

    def __init__(self, hidden):
        self.hidden = hidden

    def __call__(self, *_, **__):
        return self.hidden


# mlx-lm rearranges these as it loads: Mixtral's experts only if it sees those of layer 0.
REARRANGED = {
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 32, "kv_lora_rank": 32},
}


def written(mlx_lm, folder, kind):
    if kind in CONFIGS:
        return saved(mlx_lm, folder, CONFIGS[kind])
    sizes = {name: size for name, size in SIZES.items() if name != "head_dim"}
    config = transformers.AutoConfig.for_model(kind, **sizes, **REARRANGED[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder, max_shard_size="1MB")
    return folder


@pytest.mark.parametrize("kind", ["llama", "tied", "quantised", *REARRANGED])
def test_every_node_gets_the_whole_models_logits_or_an_error(hub, pull, mlx_lm, mx, tmp_path, kind):
    whole = tmp_path / "whole"
    hub.add("org/tiny", written(mlx_lm, whole, kind))
    wanted = np.array(mlx_lm.utils.load_model(whole)[0](mx.array([TOKENS])).astype(mx.float32))
    shares = [range(2), range(2, 5), range(5, 6)]
    flags = [("--layers", "0:2"), ("--stage", "2:5"), ("--layers", "5,outside")]
    folders = [pull(*each, node=f"node{number}") for number, each in enumerate(flags)]
    for folder in folders:
        assert_complete(folder)
    for logits in logits_on_each(mlx_lm, mx, list(zip(folders, shares, strict=True))):
        models.assert_same(logits, wanted)

    moved = [range(3), range(3, 5), range(5, 6)]  # exo has placed the layers otherwise
    with pytest.raises(ValueError, match=r"size|shape"):
        logits_on_each(mlx_lm, mx, list(zip(folders, moved, strict=True)))


def test_a_node_fetches_its_layers_and_what_is_outside_them(hub, pull):
    files = models.llama(layers=8, width=256, shards=2)
    hub.add("org/tiny", files)
    tensors = models.reference(files)
    wanted = models.layers_of(tensors, [3, 4]) | {
        n: t for n, t in tensors.items() if "layers" not in n
    }
    got = models.reference(pull("--layers", "3:5"))
    assert got.keys() == tensors.keys()
    models.assert_same({name: tensor for name, tensor in got.items() if tensor.size}, wanted)
    assert hub.sent(".safetensors") < sum(tensor.nbytes for tensor in wanted.values()) + 600_000
    models.assert_same(
        preheat.load(SOURCE, layers=[range(3, 5), "outside"], framework="np"), wanted
    )


def test_a_whole_model_is_links_and_outlives_the_cache(hub, pull, cache):
    files = models.llama() | {"README.md": b"#"}
    hub.add(
        "org/tiny", files | {"model.fp16.safetensors": models.llama(seed=1)["model.safetensors"]}
    )
    folder = pull("--all")
    assert folder.name == "org--tiny"
    assert_complete(folder)
    assert (folder / "model.safetensors").samefile(cache.pull(SOURCE) / "model.safetensors")
    cache.remove(SOURCE)
    assert models.read(folder).items() >= files.items()


def test_weights_of_other_names_from_any_source(minio, pull, run, tmp_path):
    files = models.llama()
    template = f"{minio.url}/m/{{layer_id}}.safetensors"
    run("split", models.write(files, tmp_path / "m"), template)
    assert "--as ORG/NAME" in pull(source=template, code=2)
    folder = pull("--as", "org/tiny", source=template)
    assert_complete(folder)
    models.assert_same(models.reference(folder), models.reference(files))


def test_a_later_pull_leaves_nothing_of_the_earlier_one(hub, pull):
    hub.add("org/tiny", models.llama(shards=3))
    pull("--layers", "1")
    pull()
    hub.add("org/tiny", files := models.llama(seed=1))
    folder = pull()
    assert_complete(folder)
    models.assert_same(models.reference(folder), models.reference(files))
    assert os.listdir(folder.parent) == [folder.name]


def test_refusals_lose_nothing(hub, pull, tmp_path):
    hub.add("org/tiny", models.llama())
    hub.add("org/gguf", models.gguf_llama())
    own = models.write(files := models.llama(seed=1), tmp_path / "node" / "org--tiny")
    assert "did not put there" in pull(code=1)
    assert "whole layers" in pull("--names", "*", code=2)
    assert "safetensors" in pull(source="hf://org/gguf", code=1)
    assert "ORG/NAME" in pull("--as", "org/tiny/../..", code=2) + pull("--as", "a/b@c", code=2)
    assert "no layer 9" in pull("--layers", "9", node="other", code=2)
    assert models.read(own) == files
    assert os.listdir(own.parent) == [own.name]


@pytest.mark.parametrize(
    ("env", "place"),
    [({"EXO_HOME": "elsewhere"}, "elsewhere/models"), ({"XDG_DATA_HOME": "~/d"}, "d/exo/models")],
)
def test_the_folder_follows_exos_settings(hub, run, monkeypatch, env, place):
    monkeypatch.setattr("sys.platform", "linux")
    for name, value in env.items():
        monkeypatch.setenv(name, os.path.expanduser(value))
    hub.add("org/tiny", models.llama())
    assert run("pull", SOURCE, "--exo", "--json").json["path"] == f"{Path.home()}/{place}/org--tiny"


def test_mlx_lm_and_exo_open_what_split_writes(run, mlx_lm, mx, tmp_path):
    whole = saved(mlx_lm, tmp_path / "whole", CONFIGS["quantised"])
    run("split", whole, tmp_path / "split")
    assert_complete(tmp_path / "split")
    ours, stock = (
        mlx_lm.load(str(it))[0](mx.array([TOKENS])) for it in (tmp_path / "split", whole)
    )
    assert mx.array_equal(ours, stock)


def exo_node(folder, *arguments, **env):
    env = os.environ | {"EXO_DEFAULT_MODELS_DIR": str(folder), **env}
    command = [EXO, NODE, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def output_of(node):
    try:
        printed = node.communicate(timeout=150)[0]
    finally:
        node.kill()
    assert node.returncode == 0
    return printed.strip()


@needs_exo
@pytest.mark.parametrize("origin", ["hub", "minio"])
def test_exos_downloader_works_through_a_server(hub, request, serve, tmp_path, origin):
    files = models.llama(width=256, shards=2) | {"extra/notes.txt": b"in a folder"}
    hub.add("org/tiny", files)
    alias = "org=" + request.getfixturevalue("minio").put(files, "m/tiny").removesuffix("tiny")
    server = serve(*(["--alias", alias] if origin == "minio" else []))
    first = "model-00001-of-00002.safetensors"
    models.write({f"{first}.partial": files[first][:5000]}, tmp_path / "node1" / "org--tiny")
    for node in ("node0", "node1"):  # cold, then warm and resumed
        folder = output_of(
            exo_node(tmp_path / node, "download", "org/tiny", HF_ENDPOINT=server.url)
        )
        assert models.read(Path(folder)) == files
    assert hub.sent(".safetensors") <= 1.05 * sum(map(len, files.values())) * (origin == "hub")


@needs_exo
@pytest.mark.parametrize("how", ["layers", "split"])
def test_exos_pipeline_gives_mlx_lms_tokens(hub, real_model, pull, run, mlx_lm, mx, tmp_path, how):
    hub.add(SMOL, whole := real_model(SMOL))
    model, tokenizer = mlx_lm.load(str(whole))
    wanted = list(prompt := tokenizer.encode("The capital of France is"))
    for _ in range(4):
        wanted.append(model(mx.array([wanted]))[0, -1].argmax().item())

    shares = [(0, 10), (10, 20), (20, 30)]
    ring = tmp_path / "ring.json"
    ring.write_text(json.dumps([[f"127.0.0.1:{tools.free_port()}"] for _ in shares]))
    if how == "split":
        run("split", whole, tmp_path / "node" / SMOL.replace("/", "--"))
        homes = [tmp_path / "node"] * len(shares)
    else:
        homes = [pull("--layers", f"{a}:{b}", source=SMOL, node=f"{a}").parent for a, b in shares]
    nodes = [
        exo_node(home, "generate", SMOL, *share, *prompt, MLX_HOSTFILE=ring, MLX_RANK=str(rank))
        for rank, (home, share) in enumerate(zip(homes, shares, strict=True))
    ]
    assert list(map(output_of, nodes)) == [" ".join(map(str, wanted))] * len(shares)
