"""Limits on a connection that uvicorn does not set: the time for a request to arrive, and the size of its headers."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 1024


def create_protocol_class(request_timeout: float) -> type[asyncio.Protocol]:
    """A protocol that closes a connection whose request has not arrived in full after `request_timeout` seconds."""

    class LimitedProtocol(HttpToolsProtocol):
        _timer: asyncio.TimerHandle | None = None
        _header_bytes: int | None = None  # None except while headers are arriving

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_timer()
            super().connection_lost(exc)

        def data_received(self, data: bytes | memoryview) -> None:
            is_continuation = self._header_bytes is not None
            super().data_received(data)
            if is_continuation and self._header_bytes is not None:
                self._header_bytes += len(data)
                if self._header_bytes > MAX_HEADER_BYTES:
                    self.send_400_response(f"The request headers are over {MAX_HEADER_BYTES} bytes.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._header_bytes = 0
            self._start_timer()

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            super().on_message_complete()
            if not self.cycle.response_complete:
                self._cancel_timer()

        def _start_timer(self) -> None:
            self._cancel_timer()
            self._timer = self.loop.call_later(request_timeout, self.transport.close)

        def _cancel_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()

    return LimitedProtocol
