"""Registers the backend with torch as "anyccl", and with `ANYCCL_REPLACE_GLOO` as "gloo" too."""

import logging
import sys
from functools import cache, wraps
from typing import Any

import torch
from _anyccl_autoload import VARIABLE, replaces_gloo

from .._errors import Unsupported
from . import operator

# A backend in Python exists from 2.14. Before 2.16 its work cannot tell a message's source, or that it is complete.
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.16.0.dev"
# Torch puts some tensors of its own on whatever device is listed beside the CPU.
DEVICE_TYPES = ["cpu", "cuda"] if torch.version.cuda or torch.version.hip else ["cpu"]


def _asked_for() -> Any:
    """Returns the backend that the script asked for on each device.

    Torch does not pass that to the function that creates a backend, so this reads it from the frame of that one's caller.
    """
    return sys._getframe(2).f_locals["backend_config"]


def _create_backend(options: Any, _backend_options: object) -> object:
    from .backend import Backend

    # A group holds one backend of each type, and would silently give one custom backend the other's tensors too.
    asked, registry = _asked_for(), torch.distributed.Backend
    for name in asked.device_backend_map.values():
        is_ours = name == "anyccl" or (name == "gloo" and replaces_gloo())
        if not is_ours and registry.backend_type_map.get(name) == registry.backend_type_map["anyccl"]:
            raise Unsupported(f'torch cannot put two custom backends in one group, as in "{asked}"; use a new_group')
    if options.enable_reconfigure:
        from .reconfigurable import Reconfigurable

        if len(set(asked.device_backend_map.values())) > 1:
            raise Unsupported(f'a group with several backends cannot be reconfigured, as in "{asked}"')
        return Reconfigurable(options, list(asked.device_backend_map))
    return Backend(options)


def _create_process_group(options: Any, _backend_options: object) -> object:
    from .process_group import ProcessGroup

    # Torch drops every other backend once it has our group.
    asked = _asked_for()
    if set(asked.device_backend_map.values()) != {"anyccl"}:
        raise Unsupported(
            f'torch {torch.__version__} cannot put anyccl in one group with another backend, as in "{asked}"; '
            "use torch 2.16 or later, or a new_group for each backend"
        )
    return ProcessGroup(options, list(asked.device_backend_map))


def _replace_gloo_before_python_backends(c10d: Any) -> None:
    """Wraps torch's creation of groups, since before 2.16 it builds Gloo without asking the registry."""
    make_group = c10d._new_process_group_helper

    @wraps(make_group)
    def make_ours(size: int, rank: int, ranks: list[int], backend: str, *more: Any, **named: Any) -> Any:
        asked = c10d.BackendConfig(backend)
        backends = asked.device_backend_map
        if backends.get("cpu") != "gloo" or set(backends.values()) != {"gloo"}:
            if "gloo" in backends.values():
                message = '%s has no effect on the group "%s", which needs torch 2.16 or later'
                logging.getLogger("anyccl").warning(message, VARIABLE, asked)
            return make_group(size, rank, ranks, backend, *more, **named)
        ours = "cpu:anyccl" if len(backends) == 1 else "anyccl"
        group, store = make_group(size, rank, ranks, ours, *more, **named)
        if group in c10d._world.pg_map:
            # Frameworks go by this name, and new groups inherit it.
            c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), str(asked)
        return group, store

    c10d._new_process_group_helper = make_ours


@cache
def register_once() -> None:
    dist: Any = torch.distributed
    if not dist.is_available():
        return
    create = _create_backend if HAS_PYTHON_BACKENDS else _create_process_group
    dist.Backend.register_backend("anyccl", create, extended_api=True, devices=DEVICE_TYPES)
    if replaces_gloo():
        if HAS_PYTHON_BACKENDS:
            # This does not use Gloo's own backend type, from which DDP would conclude that it has Gloo's C++ class.
            dist.Backend.register_backend("gloo", create, extended_api=True, devices=DEVICE_TYPES)
        else:
            _replace_gloo_before_python_backends(dist.distributed_c10d)
    operator.define()
