"""Starting the server, in the order that fails soonest and is ready soonest."""

import logging
import signal
import socket
import ssl
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

from octavo.core.options import EngineOptions
from octavo.core.outputs import GenerationError
from octavo.core.system.imports import importing
from octavo.core.validation import InvalidValue
from octavo.frontend.client.replicas import engine_processes
from octavo.frontend.pinning import pinned
from octavo.runner.memory.fit import check_gguf_fits
from octavo.server.options import ApiOptions, HttpOptions

_UNREAD_SECONDS = 600

_logger = logging.getLogger("octavo")


def serve(engine: EngineOptions, api: ApiOptions, http: HttpOptions) -> None:
    """Serve until SIGTERM or Ctrl-C, or until the engine is lost for good, which is an error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("octavo").setLevel(http.log_level.upper())
    # uvicorn raises the signal again once it has drained. By default that would skip all cleanup.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    check_certificate(http)
    engine.parallel.check_driven()
    with ExitStack() as stack:
        listeners = [stack.enter_context(_bind(http.host, http.port, "--port"))]
        http = replace(http, port=listeners[0].getsockname()[1])
        if http.metrics_port is not None:
            listeners += [
                stack.enter_context(_bind(http.host, http.metrics_port, "--metrics-port"))
            ]
            http = replace(http, metrics_port=listeners[1].getsockname()[1])
        engine = pinned(engine)
        check_gguf_fits(engine)
        link = stack.enter_context(closing(engine_processes(engine, http.step_timeout)))
        # These imports take seconds, while the engine does its own and loads the model.
        with importing():
            from octavo.frontend.async_llm import AsyncLLM
            from octavo.server.app import build_app
            from octavo.server.http.server import HttpServer
            from octavo.server.metrics import Metrics
            from octavo.server.service import Service
            from octavo.server.summary import summary

        with AsyncLLM.over(link, engine) as llm:
            service = Service(llm, engine.model.model, api, http.max_open_sequences)
            for line in summary(engine, llm.requests.limits):
                _logger.info("%s", line)
            metrics = Metrics(service)
            server = HttpServer(build_app(service, metrics, http), service, metrics, http)
            server.run(listeners)
    if server.failure:
        raise GenerationError(f"the server has stopped: {server.failure}")


def _bind(host: str, port: int, flag: str) -> socket.socket:
    """Reserve the port. Connections are refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "linux":  # Drops a client that has stopped reading, or has vanished.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidValue(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or {flag}"
        ) from None
    return listener


def check_certificate(options: HttpOptions) -> None:
    if options.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        except OSError as error:
            files = " and ".join(filter(None, [options.ssl_certfile, options.ssl_keyfile]))
            raise InvalidValue(
                f"cannot read {files}: {error.strerror or error}; --ssl-certfile and --ssl-keyfile "
                f"must name a certificate and its key, in PEM"
            ) from None
        try:
            if options.ssl_ca_certs:
                context.load_verify_locations(options.ssl_ca_certs)
            if options.ssl_ciphers:
                context.set_ciphers(options.ssl_ciphers)
        except OSError as error:
            raise InvalidValue(
                f"--ssl-ca-certs must name certificates in PEM, and --ssl-ciphers ciphers that "
                f"OpenSSL has: {error.strerror or error}"
            ) from None
