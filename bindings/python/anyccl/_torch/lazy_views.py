"""Lets conjugate and negative views reach the backend.

Torch's collectives do not declare which tensors they write. So the dispatcher hands a backend a copy of such a view,
and the result goes into that copy and is lost.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .eager import never_compiled

_KEYS: Any = torch._C.DispatchKey


@never_compiled
def _dispatch(operator: Any, group_index: int, keys: Any, *arguments: Any, **named: Any) -> Any:
    device = next(leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    if dist.ProcessGroup.unbox(arguments[group_index])._get_backend(device).name() != "anyccl":
        # Other backends get resolved copies, as the dispatcher would give them.
        arguments = tree_map_only(Tensor, lambda tensor: tensor.resolve_conj().resolve_neg(), arguments)
    return operator.redispatch(keys.remove(_KEYS.Conjugate).remove(_KEYS.Negative), *arguments, **named)


@cache
def pass_through() -> object:
    """Registers the kernels. They last as long as their library object, which is returned so that `@cache` holds it."""
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::") and "." not in qualified:
            operator = getattr(torch.ops.c10d, qualified.removeprefix("c10d::")).default
            names = [argument.name for argument in operator._schema.arguments]
            if "process_group" in names:
                for key in "Conjugate", "Negative":
                    library.impl(
                        operator, partial(_dispatch, operator, names.index("process_group")), key, with_keyset=True
                    )
    return library
