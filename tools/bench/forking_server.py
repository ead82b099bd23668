"""The `octavo` command, but with engines forked from a process that has imported torch already.

That import is nearly all of a tiny model's restart.
"""

import multiprocessing
import socket
import sys

from octavo.core.system.channel import Channel
from octavo.core.system.processes import EXIT_SECONDS
from octavo.frontend.client import engine_main, engine_process

FORKS = multiprocessing.get_context("forkserver")


def run_engine(stream: socket.socket) -> None:
    vars(engine_main)["join_parent"] = lambda: Channel(stream)
    engine_main.main()


class ForkedChild:
    """A stand-in for `Child`."""

    def __init__(self, *_: object) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = FORKS.Process(target=run_engine, args=(theirs,), daemon=True)
            self._process.start()

    def end(self, patience: float = EXIT_SECONDS) -> str:
        self._process.join(patience)
        self._process.kill()
        self._process.join()
        return f"ended with {self._process.exitcode}"


if __name__ == "__main__":
    from octavo.cli import main

    FORKS.set_forkserver_preload([engine_process.__name__, "octavo.frontend.client.launch"])
    vars(engine_process)["Child"] = ForkedChild
    main(sys.argv[1:])
