"""The backend for `torch.distributed`. This module arranges for it to be registered, and does not import torch.

Torch calls one of the `methods`. For a collective, `collectives` turns the call into a `plan`, which runs on the native
queue of one of the communicators in `links`, and the method returns a `work`. `backend` (from torch 2.16) and
`process_group` (before that) have the two classes through which torch reaches those methods.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def register() -> None:
    """Registers the backend with torch. This is also the package's entry point, by which torch finds the name "anyccl"."""
    from .registration import register_once

    register_once()


class _Loader:
    """Wraps torch's own loader, to register the backend as soon as torch has been imported."""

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
    """An import hook that gives torch a `_Loader`."""

    # The finder is switched off and not removed from sys.meta_path, since another thread may be iterating over that list.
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
