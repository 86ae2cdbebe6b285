"""For tests that count the origin's bytes, and do not start Preheat's processes by `swarm`."""

# Past each of these, a process does without another, and reads the origin itself.
STARTUP = """
import importlib
for module, name in [
    ("_peers.neighbours", "SILENCE"),
    ("_peers.schedule", "_LATE"),
    ("_peers.schedule", "_PATIENCE"),
    ("_peers.schedule", "_GUEST_PATIENCE"),
    ("_cache.servers.fleet", "_CHECK"),
    ("_cache.servers.roster", "_OWN_TIMEOUT"),
    ("_transfer.headers", "_TURN_WAIT"),
]:
    module = importlib.import_module("preheat." + module)
    if not hasattr(module, name):
        raise SystemExit(f"{module.__name__} has no {name}")
    setattr(module, name, 30)
"""


def patient(folder):
    """The environment of processes that do not take a loaded machine for a stalled member."""
    (folder := folder / "patient").mkdir()
    (folder / "sitecustomize.py").write_text(STARTUP)
    return {"PYTHONPATH": str(folder)}
