"""Makes "anyccl" a backend of `torch.distributed`, without importing torch."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_TARGET = "torch.distributed"


def _create(options: Any, _backend_options: object) -> object:
    from .group import ProcessGroup

    return ProcessGroup(options)


def device_types() -> list[str]:
    # Torch puts some tensors of its own on whatever device is listed beside the CPU.
    from torch import version

    return ["cpu", "cuda"] if version.cuda or version.hip else ["cpu"]


def _register(dist: Any) -> None:
    if dist.is_available():
        dist.Backend.register_backend("anyccl", _create, extended_api=True, devices=device_types())


class _Loader:
    """Stands in for the module's own loader until the module runs."""

    def __init__(self, finder: "_Finder", inner: Any) -> None:
        self._finder, self._inner = finder, inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._inner
        self._inner.exec_module(module)
        self._finder.is_wanted = False
        _register(module)


class _Finder:
    # It stays in sys.meta_path, since another thread may be going through that list.
    is_wanted = True

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _TARGET or not self.is_wanted:
            return None
        self.is_wanted = False
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_wanted = True
        if spec is None or spec.loader is None:
            return None
        spec.loader = _Loader(self, spec.loader)
        found: ModuleSpec = spec
        return found


def register_when_imported() -> None:
    if sys.modules.get(_TARGET) is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _register(sys.modules[_TARGET])
