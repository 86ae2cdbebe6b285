"""Generate with a Llama-style model cut into stages, a process for each.

    python examples/pipeline.py hf://HuggingFaceTB/SmolLM2-135M-Instruct --stages 2

A worker starts knowing nothing. It is told the pinned source and its stage, and fetches only that.
"""

import argparse
import multiprocessing
from pathlib import Path

import preheat
from preheat.integrations.transformers import load_config, load_tokenizer


class Stage:
    """Takes tokens if it is the first and gives a token if it is the last; else hidden states."""

    def __init__(self, source, rank, stages, cache):
        tensors = cache.load(source, stage=(rank, stages))  # imports torch while it downloads

        import torch
        import transformers

        self.is_first, self.is_last = rank == 0, rank == stages - 1
        self.size = sum(tensor.nbytes for tensor in tensors.values())
        config = load_config(source, cache=cache)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.load_state_dict(tensors, strict=False, assign=True)

        # What was not fetched is still on the meta device, and is dropped.
        self.body = body = model.model
        self.layers = [i for i, it in enumerate(body.layers) if not next(it.parameters()).is_meta]
        body.layers = torch.nn.ModuleList(body.layers[i] for i in self.layers)
        for place, layer in enumerate(body.layers):
            layer.self_attn.layer_idx = place  # in this stage's own key-value cache
        body.rotary_emb = type(body.rotary_emb)(config)
        if not self.is_last:
            body.norm = torch.nn.Identity()
        self.head = (body.embed_tokens if config.tie_word_embeddings else model.lm_head).weight
        self.dtype = next(body.layers.parameters()).dtype
        self.past = transformers.DynamicCache()

    def step(self, inputs):
        import torch

        if self.is_first:
            given = {"input_ids": torch.tensor([inputs])}
        else:
            given = {"inputs_embeds": torch.from_numpy(inputs).to(self.dtype)}
        with torch.inference_mode():
            hidden = self.body(**given, past_key_values=self.past, use_cache=True).last_hidden_state
            if self.is_last:
                return torch.nn.functional.linear(hidden[:, -1:], self.head).argmax().item()
            return hidden.float().numpy()  # numpy has no bfloat16, and float32 holds it exactly


def work(connection):
    source, rank, stages, folder = connection.recv()
    stage = Stage(source, rank, stages, preheat.Cache(folder))
    first, last = stage.layers[0], stage.layers[-1]
    connection.send(f"stage {rank}/{stages}: layers {first}:{last + 1}, {stage.size / 1e6:.0f} MB")
    while (inputs := connection.recv()) is not None:
        connection.send(stage.step(inputs))


def start_worker():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        context.Process(target=work, args=(theirs,), daemon=True).start()
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate at most")
    parser.add_argument("--caches", type=Path, help="a cache for each stage, as on its own machine")
    arguments = parser.parse_args()
    if arguments.stages < 1 or not arguments.prompt:
        parser.error("give at least one stage, and a prompt")

    workers = [start_worker() for _ in range(arguments.stages)]
    with preheat.open(arguments.source) as model:
        source = model.source  # pinned, so that no two stages can get different versions
    for rank, worker in enumerate(workers):
        folder = arguments.caches and arguments.caches / f"stage-{rank}"
        worker.send((source, rank, arguments.stages, folder))
    tokenizer = load_tokenizer(source)
    for worker in workers:
        print(worker.recv())

    tokens, message = [], tokenizer(arguments.prompt).input_ids
    while len(tokens) < arguments.tokens and tokenizer.eos_token_id not in tokens:
        for worker in workers:
            worker.send(message)
            message = worker.recv()
        tokens.append(message)
        message = [message]
    for worker in workers:
        worker.send(None)
    print(f"tokens: {tokens}")
    print(arguments.prompt + tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    try:
        main()
    except preheat.Error as error:
        raise SystemExit(f"error: {error}") from None
    except EOFError:
        raise SystemExit("error: a worker ended; its own message is above") from None
