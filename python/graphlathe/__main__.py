"""The `graphlathe` command."""

import signal
import sys

from . import _native, runtime


def main() -> int:
    # The command handles Ctrl-C itself. If this process was told to ignore it, that stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    runtime.introduce()
    return _native.main(["graphlathe", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
