"""`octavo serve` on a free port of the loopback interface, for a benchmark."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def server(flags: list[str], script: str | None = None) -> Iterator[tuple[str, psutil.Process]]:
    """`script` is a program to run in place of the `octavo` command."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = [script] if script else ["-m", "octavo"]
    command = [sys.executable, *program, "serve", *flags, "--log-level", "warning"]
    with subprocess.Popen([*command, "--port", str(port)]) as process:
        try:
            while not accepts(port):
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def accepts(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
