"""The `graphlathe` command."""

import signal
import sys

from . import _native, runtime


def main() -> int:
    # As for any program, Ctrl-C ends the process at once. Files appear whole or not at all.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    runtime.introduce()
    return _native.main(["graphlathe", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
