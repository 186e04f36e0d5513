"""The backend for torch 2.16 and later. Torch's own process group calls it, through the dispatcher."""

import sys
from types import SimpleNamespace
from typing import Any

from torch._C import _distributed_c10d
from torch.autograd import profiler

from . import ddp, lazy_views
from .eager import never_compiled
from .methods import Methods

# The stubs describe only some of the methods, and other ones in each release.
_c10d: Any = _distributed_c10d


@never_compiled
class Backend(Methods, _c10d.Backend):  # type: ignore[misc]
    supports_splitting = True
    # FakeWork is torch's own class for a call that has ended, so waiting for it and recording it do not go through Python.
    _done = _c10d.FakeWork()

    def __init__(self, options: Any) -> None:
        _c10d.Backend.__init__(self, options.group_rank, options.group_size)
        self._connect(options)
        lazy_views.pass_through()
        ddp.adapt_logging_data()

    @property
    def options(self) -> Any:
        options = _c10d.Backend.Options("anyccl", self._timeout())
        options.global_ranks_in_group = self._global_ranks
        return options

    @property
    def supports_coalescing(self) -> bool:
        """If this is true, `batch_isend_irecv` coalesces its calls and returns one work.

        On CPUs, programs expect a work for each call, so the answer depends on the caller's variable `device`.
        """
        return getattr(sys._getframe(1).f_locals.get("device"), "type", "cuda") != "cpu"

    def split(self, store: Any, ranks: list[int], options: Any) -> "Backend | None":
        attach_to_child = self._links.split_device(ranks)
        if self.rank() not in ranks:
            return None
        global_ranks = [self._global_ranks[rank] for rank in ranks] if self._global_ranks else ranks
        place = {"group_rank": ranks.index(self.rank()), "group_size": len(ranks)}
        child = Backend(
            SimpleNamespace(store=store, timeout=options._timeout, global_ranks_in_group=global_ranks, **place)
        )
        attach_to_child(child._links)
        return child

    def _of_same_class(self, options: SimpleNamespace) -> "Backend":
        return Backend(options)

    def eager_connect_single_device(self, device: Any) -> None:
        """Torch calls this for a group with a `device_id`. The group's splits then need not connect the GPUs again."""
        if device.type == "cuda":
            self._links.on_device(device)

    def perform_nocolor_split(self, _device: object) -> None:
        """Torch calls this on the ranks that a new group leaves out, which have nothing to do here."""

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        if not profiler._is_profiler_enabled and self._attempt_all_reduce(tensors, opts):
            return self._done
        return Methods.allreduce(self, tensors, opts)

    allreduce_sparse = Methods.allreduce
