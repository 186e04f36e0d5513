"""The backend for `torch.distributed`. This module arranges for it to be registered, and does not import torch.

A call goes from `methods`, through `collectives`, which make a `plan` of it, to a native queue in `links`, and returns a
`work`. `backend` and `process_group` are the two classes that give those methods to torch.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def register() -> None:
    """Also the entry point by which torch finds the name."""
    from .registration import register_once

    register_once()


class _Loader:
    """Stands in for torch's own loader until torch has been imported."""

    def __init__(self, finder: "_Finder", inner: Any) -> None:
        self._finder, self._inner = finder, inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._inner
        self._inner.exec_module(module)
        self._finder.is_wanted = False
        register()


class _Finder:
    # It stays in sys.meta_path, since another thread may be going through that list.
    is_wanted = True

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or not self.is_wanted:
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
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _Finder())
    else:
        register()
