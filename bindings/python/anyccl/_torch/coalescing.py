"""The calls between torch's start and end of coalescing. Those on a GPU are held back, and launched as one group."""

from typing import Any

from torch import Tensor

from .device import DeviceLink
from .device_transfers import DeviceTransfers, Message
from .device_work import Deferred, OnStream
from .links import Links
from .plan import Plan


class Coalescing:
    def __init__(self, links: Links, transfers: DeviceTransfers) -> None:
        self._links, self._transfers = links, transfers
        self.works: list[Any] = []
        self.messages: list[Message] = []
        self._collectives: list[tuple[DeviceLink, Plan, Deferred]] = []

    def defer(self, link: DeviceLink, plan: Plan, results: list[Tensor]) -> Deferred:
        work = Deferred(results, lambda *_: self.flush())
        self._collectives.append((link, plan, work))
        return work

    def flush(self) -> None:
        """Launches the calls that have been held back.

        This also runs before the end of coalescing when a call cannot wait for it, since that end never comes if the
        program raises in between.
        """
        collectives, messages, self._collectives, self.messages = self._collectives, self.messages, [], []
        try:
            if collectives:
                link, whole, _ = collectives[0]
                for _, plan, _ in collectives[1:]:
                    whole.extend(plan)
                launch = link.launch(whole.run, on_side_stream=True)
                for _, _, work in collectives:
                    work.resolve(OnStream(work._tensors, self._links, launch))
        except BaseException as error:
            for work in [work for *_, work in collectives] + [message.work for message in messages]:
                work.fail(error)
            raise
        if messages:
            self._transfers.make(messages, is_batch=True)
