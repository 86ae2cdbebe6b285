import pytest

from preheat._diagnosis import doctor, machine, network, sampling
from tests.files.conftest import run

__all__ = ["run"]


@pytest.fixture(autouse=True)
def _brief_probes(monkeypatch):
    monkeypatch.setattr(machine, "_CPU_SECONDS", 0)
    monkeypatch.setattr(machine, "_MOST_CHUNKS", 1)
    monkeypatch.setattr(sampling, "_SECONDS", 0.05)
    for module in (doctor, machine, network, sampling):  # a busy machine is no dead host
        monkeypatch.setattr(module, "PATIENCE", 60)
    monkeypatch.setattr(doctor, "_RESOLVING", 60)
