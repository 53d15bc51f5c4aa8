"""Running the service under uvicorn."""

import logging
import socket
from contextlib import closing
from pathlib import Path
from types import FrameType

import uvicorn

from ..errors import InputError
from ..inference.detector import Detector
from .app import create_app
from .protocol import create_protocol_class
from .security import check_token, is_loopback
from .service import Service, check_watch_directory
from .settings import ServiceSettings

logger = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT = 10  # seconds for the requests in progress to finish
_KEEP_ALIVE_TIMEOUT = 75  # seconds; longer than that of common clients, which then never write to a closed connection


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, it does not raise the signal again, which would skip `Service.close`."""
        self.force_exit = self.should_exit
        self.should_exit = True


def open_listener(settings: ServiceSettings) -> socket.socket:
    """Check `settings` and take the port. Call it before loading the model, so that a mistake is reported at once."""
    check_token(settings.token, settings.host)
    check_watch_directory(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on `host` {settings.host}, `port` {settings.port}: {error.strerror}") from None
    # Connections inherit it. Without it, the body of a response waits 40 ms for the headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
        # The extra time lets the application answer a slow upload with 408 first.
        http=create_protocol_class(service.settings.request_timeout + 2),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
    )
    return _Server(config)


def run_service(detector: Detector, model_path: Path, settings: ServiceSettings, listener: socket.socket) -> None:
    """Serve on `listener`, from `open_listener`, until SIGINT or SIGTERM."""
    detector.warm_up()
    with closing(Service(detector, model_path, settings)) as service:
        server = create_server(service)
        host, port = listener.getsockname()[:2]
        logger.info("Records are kept in %s", service.store.directory)
        if settings.watch_directory:
            logger.info("Watching %s", settings.watch_directory.resolve())
        if not is_loopback(host):
            logger.warning("HTTP is not encrypted. Outside a trusted network, put a TLS proxy in front of the service")
        logger.info("Serving at http://%s:%d/ (Ctrl-C stops)", f"[{host}]" if ":" in host else host, port)
        server.run([listener])
