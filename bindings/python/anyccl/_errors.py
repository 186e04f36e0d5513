"""One class for each kind of error. The native code finds them by name."""


class Error(RuntimeError):
    """A failure. Any but `InvalidArgument` and `Unsupported` fails the communicator's later calls too, except `shrink`."""

    peer: int | None
    """The rank at fault, in the communicator whose call failed. For a mismatch, a rank on the other side of it."""
    job_peer: int | None
    """The rank at fault, as it was numbered when the job formed or last grew."""

    def __init__(self, message: str, peer: int | None = None, job_peer: int | None = None) -> None:
        super().__init__(message)
        self.peer, self.job_peer = peer, job_peer

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "anyccl"


Error.__module__ = "anyccl"


class InvalidArgument(Error, ValueError):
    """An array, length, rank or setting is wrong. Nothing was sent."""


class Unsupported(Error):
    """The request is valid, but this backend cannot carry it out. Nothing was sent."""


class Unavailable(Error):
    """Something that the backend needs is missing here: a library, a device, a port or a permission."""


class Mismatch(Error):
    """Ranks disagree on a call or on a setting."""


class Timeout(Error):
    """The deadline passed."""


class PeerLost(Error):
    """A rank died, left while it was needed, or can no longer be reached."""


class Aborted(Error):
    """A rank called `abort`, or was interrupted."""


class Backend(Error):
    """The operating system, a store, a vendor's library or anyccl itself failed."""


class RankFailed(Error):
    """A process of `spawn` failed. The message has its traceback, and `__cause__` its exception."""
