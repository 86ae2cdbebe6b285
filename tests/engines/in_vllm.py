"""Runs in vLLM's own Python: in_vllm.py OPTIONS [SOURCE...]

It makes an `LLM` with the options, which are JSON, and generates. Then it does so for each source:
reloaded in place with Preheat, and in a new `LLM` without. The last line has the results.
"""

import hashlib
import json
import os
import sys

from vllm import LLM, SamplingParams
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.worker.cpu_worker import CPUWorker

PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"


def use_own_experts():
    """The CPU's kernel ignores `expert_map`, and so reads past a rank's experts and crashes."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_own(self, *, topk_ids, topk_weights, expert_map, **rest):
        own = expert_map[topk_ids].to(topk_ids.dtype)
        chosen = {"topk_ids": own.clamp(min=0), "topk_weights": topk_weights * (own >= 0)}
        return apply(self, expert_map=None, **chosen, **rest)

    CPUUnquantizedExperts.apply = apply_own


def pack_heads():
    """On any CPU, a head computes from a copy of its weight, as it does with AVX-512."""
    prepare = UnquantizedEmbeddingMethod.process_weights_after_loading

    def pack(self, layer):
        prepare(self, layer)
        linear, copy = layer.cpu_linear, layer.weight.clone()
        layer.cpu_linear = lambda x, weight, bias: linear(x, copy, bias)

    UnquantizedEmbeddingMethod.process_weights_after_loading = pack


class RankWorker(CPUWorker):
    """Has a cache of its own, as on a machine of its own."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        os.environ["PREHEAT_CACHE"] += f"-rank{self.rank}"

    def load_model(self, *arguments, **options):
        """A pipeline's buffers are made in a warm-up, which the CPU build skips."""
        super().load_model(*arguments, **options)
        if self.parallel_config.enable_expert_parallel:
            use_own_experts()
        runner = self.model_runner
        make = runner.get_model().make_empty_intermediate_tensors
        runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)

    def digests(self):
        parameters = self.get_model().named_parameters()
        return {
            name: hashlib.sha256(it.detach().float().contiguous().numpy()).hexdigest()
            for name, it in parameters
        }


class DerivingWorker(CPUWorker):
    """Its model has a last step of its own, as DeepSeek V4 has."""

    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        self.get_model().process_weights_after_loading = lambda: None


class MovingWorker(CPUWorker):
    """Its model moves a weight to its parameter's device and copies it in, as Inkling does."""

    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        norm = self.get_model().model.norm

        def load_weights(weights):
            for _, weight in weights:
                norm.weight.data.copy_(weight.to(norm.weight.device))
            return {"weight"}

        norm.load_weights = load_weights


def generate(llm):
    size = llm.llm_engine.model_config.get_vocab_size()
    prompt = {"prompt_token_ids": [token % size for token in PROMPT]}
    if llm.llm_engine.model_config.runner_type == "pooling":
        return {"embedding": llm.embed(prompt, use_tqdm=False)[0].outputs.embedding}
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    [output] = llm.generate(prompt, sampling, use_tqdm=False)[0].outputs
    result = {"tokens": list(output.token_ids), "logprob": output.cumulative_logprob}
    if llm.llm_engine.vllm_config.parallel_config.enable_expert_parallel:
        result["ranks"] = llm.collective_rpc("digests")  # a few tokens may not use every expert
    return result


def reload(llm, source):
    import preheat
    from preheat.integrations.vllm import reload

    try:
        reload(llm, source)
    except preheat.Error as error:
        return {"error": str(error)} | generate(llm)
    except RuntimeError as error:
        return {"stopped": str(error)}
    return generate(llm)


def main(text, *sources):
    options = json.loads(text)
    pack_heads()
    llm = LLM(**options)
    results = [generate(llm)]
    for source in sources:
        if "load_format" in options:
            results.append(reload(llm, source))
        else:
            results.append(generate(LLM(**options | {"model": source})))
    assert ("preheat" in sys.modules) == ("load_format" in options)
    print("\nresults:", json.dumps(results), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
