"""Child processes that need no main guard, and never outlive their parent."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from octavo.core.system import cores
from octavo.core.system.channel import Channel

EXIT_SECONDS = 5


class Child:
    """A process that runs a module's `main`, and shares a socket pair with this one.

    `siblings` is how many such processes will compute on this machine's cores. Given its `place`
    among them, the child keeps to cores of its own, and so to the memory that is next to those.
    It inherits the descriptors in `files`.
    """

    def __init__(
        self, module: str, siblings: int = 1, place: int | None = None, files: Sequence[int] = ()
    ) -> None:
        # Without the working folder on its path, the child imports exactly what the parent would.
        code = f"import sys; del sys.path[0]; from {module} import main; main()"
        threads = {"OMP_NUM_THREADS": str(cores.threads_each(siblings))} if siblings > 1 else {}
        if siblings > 1 and place is not None:  # Before it has any thread, so that all inherit it.
            cpus = cores.share_of_cpus(place, siblings)
            code = f"import os; os.sched_setaffinity(0, {cpus}); {code}"
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno(), *files],
                env=threads | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def end(self, patience: float = EXIT_SECONDS) -> str:
        """Wait `patience` seconds for the process to exit, then kill it. Returns how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        code = self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        if code >= 0:
            return f"exited with status {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"was ended by signal {-code}{hint}"


def join_parent() -> Channel:
    """Tie this child's life to its parent's, and return their channel. Call this first.

    Linux kills us when our stdin, a pipe that only the parent holds, closes. That needs nothing of
    this process, which may be loading or stuck.
    """
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    # A terminal or a service manager signals every process. The parent drains, and then ends us.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    stream = socket.socket(fileno=int(sys.argv[1]))
    stream.set_inheritable(False)
    return Channel(stream)
