"""Runs in the Python that has SGLang: in_sglang.py SOURCE UPDATE

SGLang's own arguments, plug-in loading, `LoadConfig` and `DefaultModelLoader` feed a model that
only notes what it is given. The packages that need a GPU are mocks. It prints what each load got.
"""

import argparse
import hashlib
import importlib.abc
import importlib.machinery
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch

MOCKED = {"triton", "torchvision", "sgl_kernel", "flashinfer", "gguf", "IPython"}


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in MOCKED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="3.0.0", __name__=spec.name)

    def exec_module(self, module):
        pass


def main(source, update):
    # These would take the mocks for the packages.
    for name in ("torch._dynamo", "torch._inductor.compile_fx", "transformers.modeling_utils"):
        importlib.import_module(name)
    sys.meta_path.append(Mocks())
    from sglang.srt.plugins import load_plugins

    load_plugins()
    assert "preheat" not in sys.modules
    from sglang.srt.arg_groups.model_path_hook import handle_model_source_paths
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.arg_groups.resolution_hooks import run_hook
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.utils import PPMissingLayer
    from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    typed = parser.parse_args(["--model-path", source, "--load-format", "preheat"])
    run_hook(handle_model_source_paths, server_args := ServerArgs.from_cli_args(typed))
    args = resolving_view(server_args)

    # The second of two ranks that share four experts. Its own `__init__` needs their processes.
    torch.nn.Module.__init__(experts := object.__new__(FusedMoE))
    vars(experts).update(_num_global_routed=4, _num_local_routed=2, _expert_storage_rank=1)
    vars(experts).update(_has_fused_shared=False, uses_expert_location=True)
    layers = torch.nn.ModuleList([PPMissingLayer(), PPMissingLayer(), experts])
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"layers": layers})})
    config = SimpleNamespace(model_path=args.model_path, revision=args.revision, hf_config=None)
    config.quantization = None

    def digests(weights):
        return {name: hashlib.sha256(tensor.numpy()).hexdigest() for name, tensor in weights}

    options = {"model_loader_extra_config": args.model_loader_extra_config}
    loader = get_model_loader(LoadConfig(load_format=args.load_format, **options), config)
    first = digests(loader._get_all_weights(config, model))

    config.model_path = update  # as /update_weights_from_disk does it
    loader = get_model_loader(LoadConfig(load_format=args.load_format), config)
    second = digests(
        loader._get_weights_iterator(DefaultModelLoader.Source.init_new(config, model))
    )
    print("\nresults:", json.dumps([args.served_model_name, first, second]))


if __name__ == "__main__":
    main(*sys.argv[1:])
