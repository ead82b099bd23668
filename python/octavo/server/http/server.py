"""Running an app on uvicorn."""

import asyncio
import gc
import logging
import math
import socket
import sys
from functools import partial

import uvicorn
from fastapi import FastAPI

from octavo.server.http.apis import Apis
from octavo.server.http.connections import (
    IDLE_SECONDS,
    Connection,
    PendingConnections,
    room_for_connections,
)
from octavo.server.metrics import Metrics
from octavo.server.options import HttpOptions
from octavo.server.service import Service

_logger = logging.getLogger("octavo")


def _is_news(access: logging.LogRecord) -> bool:
    """False for a probe or a scrape that succeeded: they may come many times a second."""
    match access.args:
        case (_, "GET", str(path), _, 200):
            return not path.endswith(("/health", "/ready", "/metrics"))
    return True


class HttpServer(uvicorn.Server):
    """uvicorn's server, with limits on connections, a log of statistics and a timed shutdown."""

    def __init__(
        self, app: FastAPI, service: Service, metrics: Metrics, options: HttpOptions
    ) -> None:
        self._service = service
        self._options = options
        self._metrics = metrics
        self.failure: str | None = None
        """Why the server stopped, unless it was told to."""
        apis: Apis = app.state.apis
        # A head that is too large is refused before its path is known.
        connection = partial(
            Connection,
            pending=PendingConnections(room_for_connections()),
            error_body=apis.default.error_body,
        )
        config = uvicorn.Config(
            app,
            http=connection,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=options.log_level,
            ssl_keyfile=options.ssl_keyfile,
            ssl_certfile=options.ssl_certfile,
            ssl_ca_certs=options.ssl_ca_certs,
            ssl_cert_reqs=options.ssl_cert_reqs,
            ssl_ciphers=options.ssl_ciphers,
            access_log=not options.disable_uvicorn_access_log,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=math.ceil(options.shutdown_timeout) + 2,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.access").addFilter(_is_news)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A full collection would walk all of torch and transformers, and stall every stream.
        gc.freeze()
        sys.setswitchinterval(0.001)  # How long a thread that checks a large body keeps the GIL.
        await super().startup(sockets)
        options = self._options
        if options.log_stats_interval:
            self._logging = asyncio.create_task(self._metrics.log_every(options.log_stats_interval))
        if options.metrics_port is not None:
            _logger.info("metrics at %s/metrics", self._url(options.metrics_port))
        _logger.info("serving %s at %s", self._service.names[0], self._url(options.port))

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop. A server that has lost its engine for good does."""
        self.failure = self._service.llm.streams.failure
        return await super().on_tick(counter) or self.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Give requests that outlast the timeout an error, just before uvicorn would drop them."""
        asyncio.get_running_loop().call_later(
            self._options.shutdown_timeout,
            self._service.llm.streams.on_failure,
            "the server is shutting down; send the request again",
        )
        await super().shutdown(sockets)

    def _url(self, port: int) -> str:
        host, scheme = self._options.host, "https" if self._options.ssl_certfile else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
