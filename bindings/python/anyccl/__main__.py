"""The `anyccl` command."""

import signal
import sys

from . import _native

# The command starts its own ranks with this code. Unlike `-m`, it ignores a folder named anyccl in the current folder.
_RESTART = "import sys; sys.path[:] = filter(None, sys.path); from anyccl.__main__ import main; sys.exit(main())"


def main() -> int:
    # Python would act on Ctrl-C only once the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["anyccl", *sys.argv[1:]], [sys.executable, "-c", _RESTART])


if __name__ == "__main__":
    sys.exit(main())
