"""Makes `dist.shrink_group` work with this backend."""

from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d


@cache
def adapt_shrink_group() -> None:
    """Replaces the step that puts a shrunk backend in a process group.

    Torch's own declares the backend to be Gloo, which DDP then takes for the C++ class. It also needs a new connection to
    the store, which may have gone with rank 0, and assumes that only the excluded ranks are lost.
    """
    create = _c10d._create_shrunk_process_group

    @wraps(create)
    def create_for_any_backend(backend: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
        if not hasattr(backend, "_links"):
            return create(backend, ranks, metadata, is_default)
        # Torch goes on to register this list, and the store in `metadata`.
        ranks[:], metadata["store"] = backend._global_ranks or range(backend.size()), backend._links.store
        group = backend
        if not isinstance(backend, dist.ProcessGroup):
            group, kind = _c10d.ProcessGroup(metadata["store"], backend.rank(), backend.size()), _c10d.ProcessGroup.BackendType.CUSTOM
            for device in _c10d.BackendConfig(metadata["backend_config"]).device_backend_map:
                group._register_backend(torch.device(device), kind, backend)
            group._set_default_backend(kind)
        if metadata["bound_device_id"] is not None:
            group.bound_device_id = metadata["bound_device_id"]
        group._set_group_name(metadata["new_group_name"])
        group._set_group_desc(f"{'default' if is_default else metadata['original_group_name']}:shrunk")
        return group

    _c10d._create_shrunk_process_group = create_for_any_backend
