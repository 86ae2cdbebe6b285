"""Bytes to tensors: one thin module a framework, imported only when it is asked for."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable

from preheat._errors import FrameworkError, UsageError
from preheat._frameworks.base import Framework
from preheat._frameworks.ring import DeviceLink, StagingRing
from preheat._manifest import TensorInfo
from preheat._units import shown

__all__ = ["DeviceLink", "Framework", "StagingRing", "Target", "check_installed", "get_framework"]


_PACKAGES = ("torch", "numpy", "mlx", "tinygrad")
"""Each has a module of its name here, with a class of its name: `torch.Torch`."""
_ALIASES = {"pt": "torch", "pytorch": "torch", "np": "numpy"}


def check_installed(name: str) -> None:
    """Fails as `get_framework` would for a wrong or absent framework, but imports nothing."""
    package = _package_of(name)
    if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
        raise FrameworkError(f"{package} is not installed. {_remedy(package)}")


def get_framework(name: str, device: object = "cpu") -> Framework:
    check_installed(name)
    package = _package_of(name)
    try:
        module = importlib.import_module(f"{__name__}.{package}")
    except (ImportError, OSError) as error:
        raise FrameworkError(
            f"{package} is installed but cannot be imported ({error}). {_remedy(package)}"
        ) from error
    framework: Framework = getattr(module, package.title())("cpu" if device is None else device)
    return framework


class Target:
    """A framework and a device. The import takes seconds, so it waits until a download runs.

    So does `meanwhile`, the caller's own slow work. It is called again if it fails.
    """

    def __init__(
        self, name: str, device: object = "cpu", meanwhile: Callable[[], object] | None = None
    ) -> None:
        check_installed(name)
        self._name, self._device, self._meanwhile = name, device, meanwhile
        self._framework: Framework | None = None
        self._unchecked: list[TensorInfo] = []
        if _package_of(name) in sys.modules:
            self._imported()

    @property
    def is_host(self) -> bool:
        """Whether the device is the CPU. It imports nothing."""
        return self._device is None or str(self._device).lower().startswith("cpu")

    @property
    def maps(self) -> bool:
        """Whether tensors will be views of the bytes, and not copies. It imports nothing."""
        return self.is_host and _package_of(self._name) != "mlx"

    @property
    def lends_at_once(self) -> bool:
        """Whether resident bytes become tensors with no copy and no wait for a device."""
        made = self._framework
        return made is not None and not made.on_device and made.name != "mlx"

    def check(self, infos: Iterable[TensorInfo]) -> None:
        """Refuse tensors that cannot be made: now, or as soon as the framework is imported."""
        if self._framework is None:
            self._unchecked += infos
        else:
            self._framework.check(infos)

    def framework(self) -> Framework:
        """Call it only once the download runs."""
        meanwhile, self._meanwhile = self._meanwhile, None
        if meanwhile is not None:
            try:
                meanwhile()
            except BaseException:
                self._meanwhile = meanwhile  # for a load that starts again
                raise
        return self._imported()

    def _imported(self) -> Framework:
        if self._framework is None:
            self._framework = get_framework(self._name, self._device)
            unchecked, self._unchecked = self._unchecked, []
            self._framework.check(unchecked)
        return self._framework


def _package_of(name: object) -> str:
    typed = name.strip().lower() if isinstance(name, str) else ""
    if (package := _ALIASES.get(typed, typed)) in _PACKAGES:
        return package
    raise UsageError(
        f"There is no framework {shown(name)}. Give 'torch', 'numpy', 'mlx' or 'tinygrad'."
    )


def _remedy(package: str) -> str:
    if package == "numpy":
        return "Run `pip install --force-reinstall numpy`."
    return f"Run `pip install 'preheat[{package}]'`, or pass framework='numpy'."
