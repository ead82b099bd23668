"""A rank on another node, which takes its commands over TCP. Ray runs it as an actor.

Nothing here imports huggingface_hub, which reads its variables once, as it is imported: the
driver's must be in place by then.
"""

import hmac
import os
import socket
from contextlib import suppress

from octavo.core.system.channel import Channel
from octavo.executor import worker

_KEY_SECONDS = 5


class RemoteWorker:
    """A worker that the driver connects to, on the port that `listen` returns."""

    def listen(self, address: str) -> int:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        return self._listener.getsockname()[1]

    def serve(self, key: bytes, environment: dict[str, str], timeout: float) -> None:
        """Stop listening at the first caller that has the key, and run its commands."""
        os.environ.update(environment | os.environ)
        with self._listener as listener:
            while not _has_key(caller := listener.accept()[0], key):
                caller.close()
        # A node that is cut off never sees the socket close. Unacknowledged heartbeats end it.
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * timeout))
        worker.serve(Channel(without_delay(caller)))


def without_delay(stream: socket.socket) -> socket.socket:
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return stream


def _has_key(caller: socket.socket, key: bytes) -> bool:
    caller.settimeout(_KEY_SECONDS)
    given = b""
    with suppress(OSError):
        while len(given) < len(key) and (more := caller.recv(len(key) - len(given))):
            given += more
    return hmac.compare_digest(given, key)
