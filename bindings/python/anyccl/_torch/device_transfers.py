"""Sends and receives of GPU tensors, over NCCL or RCCL.

Torch lets one end of a transfer be in a batch and the other not, so both ends have to use the same communicator either
way. Two ranks agree on it by a handshake in their first transfer. If that transfer is in a batch on both, and the group's
communicator needs no other rank to connect, they use the group's, on which a batch is one launch. Otherwise they connect
a communicator for each direction, which never blocks the caller.

Each message is also announced by an empty message on the host. That tells a receive from any rank whom to receive from, and
turns a transfer between a GPU tensor and a CPU tensor into a `Mismatch`.
"""

import threading
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from .._errors import Error, InvalidArgument
from .._native import Posted
from .device import DeviceLink, Launch
from .device_work import Deferred, TransferOnStream
from .host_transfers import name_of, post_array, post_tensor
from .links import Links
from .tensors import copy_into, detach_all, is_direct, readable, to_dlpack

# These are above all of torch's tags, and above the tag of `monitored_barrier`.
_HANDSHAKE_TAG, _STAGED_TAG = (1 << 31) + 1, (1 << 31) + 2


class Message:
    """One send or receive, with its tensor as it is at the call."""

    def __init__(self, is_send: bool, tensor: Tensor, peer: int | None, work: Deferred) -> None:
        self.is_send, self.work, work.peer = is_send, work, peer
        try:
            self.tensor: Tensor = detach_all(tensor)
            is_usable = is_direct(self.tensor)
        except ValueError as cause:
            raise InvalidArgument(f"{name_of(is_send, peer)}: {cause}") from cause
        self.buffer = self.tensor if is_usable else readable(self.tensor) if is_send else tensor.new_empty(tensor.shape)
        self.ready = torch.cuda.current_stream(tensor.device).record_event()

    @property
    def peer(self) -> int:
        return self.work.source_rank()


def _launch(link: DeviceLink, parts: list[tuple[bool, Tensor, int]], copies: list[Message], ready: object) -> Launch:
    def enqueue() -> None:
        transfers = [(is_send, to_dlpack(buffer), peer, 0) for is_send, buffer, peer in parts]
        link.queue.batch(transfers, torch.cuda.current_stream(link.device).cuda_stream)
        for message in copies:
            copy_into(message.tensor, message.buffer)

    return link.launch(enqueue, on_side_stream=True, ready=ready)


def _make(links: Links, link: DeviceLink | None, messages: list[Message], rank_of: Callable[[int], int]) -> None:
    """Launches the messages on `link`, on which `rank_of` gives a peer's rank.

    `link` is `None` where there is no NCCL or RCCL, and the messages are then staged through the host.
    """
    try:
        if link is None:
            for message in messages:
                message.ready.synchronize()
                work = post_tensor(links, message.is_send, message.tensor, message.peer, _STAGED_TAG)
                message.work.resolve(work)
            return
        parts = [(message.is_send, message.buffer, rank_of(message.peer)) for message in messages]
        copies = [message for message in messages if not message.is_send and message.buffer is not message.tensor]
        launch = _launch(link, parts, copies, messages[-1].ready)
        for message in messages:
            message.work.resolve(TransferOnStream([message.tensor], links, launch))
    except BaseException as error:
        _fail(messages, error)
        raise


def _fail(messages: list[Message], error: BaseException) -> None:
    for message in messages:
        if message.work.made is None:
            message.work.fail(error)


class _Pair:
    """The state of GPU transfers between this rank and one peer: their handshake, and their own communicators if any."""

    def __init__(self, links: Links, first: Message, is_batched: bool) -> None:
        self._links, self._peer = links, first.peer
        self._offers_group = is_batched and (links.device is not None or links.host.handle.size == 2)
        self._probe, self._ready = first.buffer.new_empty(1, dtype=torch.uint8), first.ready
        self._peers_offer = bytearray(1)
        self._handshake = post_array(links, False, self._peers_offer, self._peer, _HANDSHAKE_TAG)
        self.last_sent = post_array(links, True, bytes([self._offers_group]), self._peer, _HANDSHAKE_TAG)
        self._uses_group: bool | None = None
        # The pair's communicators once they are connected. The key is True for the one on which this rank sends.
        self._link_by_direction: dict[bool, DeviceLink] = {}
        self._failure: BaseException | None = None
        self._lock = threading.RLock()
        # The messages that wait for those communicators, or None once connecting has ended.
        self.backlog: deque[Message] | None = deque()

    def uses_group(self) -> bool:
        """Returns whether the pair uses the group's communicator. If this rank has offered to, it waits for the peer."""
        if self._uses_group is None:
            if self._offers_group:
                self._await_handshake()
            self._uses_group = self._offers_group and bool(self._peers_offer[0])
            if not self._uses_group:
                self._links.notifier.run_on_thread(self._connect)
        return self._uses_group

    def _await_handshake(self) -> None:
        try:
            self._handshake.wait(self._links.host.timeout)
        except Error as error:
            self._links.explain(error)
            raise

    def _connect(self) -> None:
        links, is_lower = self._links, self._links.host.handle.rank < self._peer
        try:
            # Otherwise torch would go back to GPU 0 after each stream, and make a context there.
            torch.cuda.set_device(self._probe.device)
            self._await_handshake()
            for is_send, link in zip((is_lower, not is_lower), links.connect_pair(self._peer, self._probe.device)):
                # The first transfer in a direction blocks until both ends have made it.
                _launch(link, [(is_send, self._probe, int(is_lower))], [], self._ready)
                link.synchronize()
                self._link_by_direction[is_send] = link
        except Exception as error:  # noqa: BLE001 (the works raise it)
            self._failure = error
        with self._lock:
            backlog, self.backlog = self.backlog or (), None
            for message in backlog:
                with suppress(Exception):
                    self.make([message])

    def make(self, messages: list[Message]) -> None:
        """Launches messages that are all sends or all receives, or queues them while the pair is still connecting."""
        with self._lock:
            if self.backlog is not None:
                return self.backlog.extend(messages)
            if self._failure is not None:
                return _fail(messages, self._failure)
            is_lower = self._links.host.handle.rank < self._peer
            _make(self._links, self._link_by_direction.get(messages[0].is_send), messages, lambda _: int(is_lower))


class DeviceTransfers:
    """A group's GPU sends and receives, with all its peers."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._pairs: dict[int, _Pair] = {}
        # A receive from any rank whose sender is not known yet, and the receives after it, with their announcements.
        self._undecided: deque[tuple[Message, Posted]] = deque()
        links.before_close.append(self._finish_sends)

    def announce(self, message: Message) -> bool:
        """Posts the message's announcement on the host, and returns whether the message can be launched now."""
        announcement = post_array(self._links, message.is_send, array("H"), message.work.peer, 0)
        if message.is_send:
            if pair := self._pairs.get(message.peer):
                pair.last_sent = announcement
        elif message.work.peer is None or self._undecided:
            self._undecided.append((message, announcement))
            return False
        return True

    def decide(self, work: Deferred, may_block: bool) -> None:
        """Learns the senders of the undecided receives up to `work`, and launches those receives."""
        while any(message.work is work for message, _ in self._undecided):
            message, announcement = self._undecided[0]
            if not (may_block or announcement.is_done()):
                return
            try:
                message.work.peer = announcement.wait(self._links.host.timeout)
            except Error as error:
                if not announcement.is_done():
                    raise
                self._links.explain(error)
                message.work.fail(error)
            self._undecided.popleft()
            if message.work.made is None:
                self.make([message], is_batch=False)

    def make(self, messages: list[Message], *, is_batch: bool) -> None:
        links, rank = self._links, self._links.host.handle.rank
        try:
            for message in messages:
                if message.peer not in self._pairs:
                    self._pairs[message.peer] = _Pair(links, message, is_batch)
            in_group, by_direction = [], dict[tuple[int, bool], list[Message]]()
            for message in messages:
                if self._pairs[message.peer].uses_group():
                    in_group.append(message)
                else:
                    by_direction.setdefault((message.peer, message.is_send == (rank < message.peer)), []).append(
                        message
                    )
            # All ranks launch on the pairs' communicators in one order, in case a GPU cannot run them at the same time.
            for (peer, _), own in sorted(by_direction.items()):
                self._pairs[peer].make(own)
            if in_group:
                link = links.on_device(in_group[0].tensor.device)
                _make(links, link if link.uses_vendor else None, in_group, int)
        except BaseException as error:
            queued = [message for pair in self._pairs.values() for message in list(pair.backlog or ())]
            _fail([message for message in messages if message not in queued], error)
            raise

    def _finish_sends(self) -> None:
        for pair in self._pairs.values():
            with suppress(Error):
                for message in list(pair.backlog or ()):
                    if message.is_send:
                        message.work.wait()
                pair.last_sent.wait(self._links.host.timeout)
