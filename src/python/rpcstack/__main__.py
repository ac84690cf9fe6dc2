"""The rpcstack command, with this interpreter's TVM."""

import os
import signal
import sys

from ._program import build_environment, find_program


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(find_program(), ["rpcstack", *sys.argv[1:]], build_environment())


if __name__ == "__main__":
    main()
