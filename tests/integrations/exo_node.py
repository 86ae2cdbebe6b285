"""One node's work, by exo's own code. It runs in exo's Python, which need not have Preheat.

exo_node.py download MODEL
exo_node.py generate MODEL START END TOKEN...    in an MLX ring: MLX_HOSTFILE, MLX_RANK
"""

import asyncio
import inspect
import sys

from exo.download import download_utils
from exo.shared.models.model_cards import ModelCard, ModelTask
from exo.shared.types.common import ModelId
from exo.shared.types.worker.shards import PipelineShardMetadata


def shard_of(model, start=0, end=1, rank=0, world=1):
    card = ModelCard.model_construct(model_id=ModelId(model), tasks=[ModelTask.TextGeneration])
    return PipelineShardMetadata.model_construct(
        model_card=card,
        device_rank=rank,
        world_size=world,
        start_layer=start,
        end_layer=end,
        n_layers=end,
    )


def download(model):
    async def ignore(*_):
        pass

    print(asyncio.run(download_utils.download_shard(shard_of(model), ignore))[0])


def generate(model_id, start, end, *prompt):
    import mlx.core as mx
    from exo.worker.engines.mlx.auto_parallel import pipeline_auto_parallel
    from mlx_lm.utils import load_model

    group = mx.distributed.init(backend="ring", strict=True)
    folder = download_utils.resolve_existing_model(ModelId(model_id))
    assert folder, "exo would download it"
    model, _ = load_model(folder, lazy=True, strict=False)
    shard = shard_of(model_id, int(start), int(end), group.rank(), group.size())
    if inspect.isgenerator(steps := pipeline_auto_parallel(model, group, shard)):
        list(steps)
    mx.eval(model.parameters())
    tokens = list(map(int, prompt))
    for _ in range(4):
        tokens.append(model(mx.array([tokens]))[0, -1].argmax().item())
    print(*tokens)


{"download": download, "generate": generate}[sys.argv[1]](*sys.argv[2:])
