"""Receiving the image of a request, within limits on size, time and memory."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from .settings import MEGABYTE, ServiceSettings

_BUFFERED_UPLOAD_COUNT = 8  # memory for all request bodies together, in uploads of the maximum size


class RefusalError(Exception):
    """A scan is refused before it is screened. The message is the cause."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Upload:
    content: bytes
    file_name: str | None = None


class UploadReader:
    """Reads request bodies. Use it from the event loop only."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._max_bytes = round(settings.max_upload_mb * MEGABYTE)
        self._timeout = settings.request_timeout
        self._buffered_bytes = 0

    @asynccontextmanager
    async def receive_upload(self, request: Request) -> AsyncIterator[Upload]:
        """Yield the body, or the one file of a multipart form. Its bytes count as buffered until the block ends.

        Only bytes that have arrived are counted, so a stalled client does not reserve the size that it announced.
        """
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks = []
        size = 0
        try:
            try:
                async with asyncio.timeout(self._timeout):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._buffered_bytes += len(chunk)
                        self._check_size(size)
            except TimeoutError:
                message = f"the upload did not finish in {self._timeout:g} seconds"
                raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, message) from None
            except ClientDisconnect:
                raise RefusalError(HTTPStatus.BAD_REQUEST, "the client disconnected during the upload") from None
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                upload = await self._parse_form(request.headers, chunks)
            else:
                upload = Upload(b"".join(chunks))
            chunks.clear()
            yield upload
        finally:
            self._buffered_bytes -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"the upload is over the limit of {self._max_bytes / MEGABYTE:g} MB"
            raise RefusalError(HTTPStatus.CONTENT_TOO_LARGE, message)
        if self._buffered_bytes > _BUFFERED_UPLOAD_COUNT * self._max_bytes:
            raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, "the service is overloaded: its upload buffer is full")

    async def _parse_form(self, headers: Headers, chunks: list[bytes]) -> Upload:
        async def iter_chunks() -> AsyncGenerator[bytes]:
            for chunk in chunks:
                yield chunk

        parser = MultiPartParser(headers, iter_chunks())
        parser.spool_max_size = self._max_bytes  # never spill a scan to the system's temporary directory
        try:
            form = await parser.parse()
        except MultiPartException as error:
            raise RefusalError(HTTPStatus.BAD_REQUEST, f"the form cannot be parsed: {error.message}") from None
        try:
            files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
            if len(files) != 1:
                raise RefusalError(HTTPStatus.BAD_REQUEST, f"the form must hold exactly one file, not {len(files)}")
            return Upload(await files[0].read(), files[0].filename)
        finally:
            await form.close()
