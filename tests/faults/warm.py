"""Imports, once for all workers, what each would otherwise import when it first needs it."""

import gc
import importlib

for name in (
    *("preheat._cli", "preheat._cli.run", "preheat._cli.serve", "preheat._server.app"),
    *("preheat._run.endpoint", "preheat._http.connections", "preheat._codec"),
    *("preheat._cache.files.pushing.tensors", "preheat._cache.following", "preheat._cache.bases"),
    *("preheat._frameworks.numpy", "tests.faults.workers", "tests.faults.injection", "psutil"),
    *("huggingface_hub._snapshot_download", "encodings.idna"),
):
    importlib.import_module(name)
gc.freeze()  # or a collection in a fork would copy all their pages
