"""The HTTP routes. They identify a scan by its id; no request names a file on the server."""

import asyncio
import threading
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal

import cv2
from fastapi import APIRouter, HTTPException, Path, Query, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from ..annotations import OUTPUT_FORMATS
from ..errors import InputError
from ..io.images import UnreadableImageError, read_image
from .exports import ScanArchive, iter_csv, iter_json_page
from .records import MAX_INTEGER, Review, ScanFilter, ScanPage, ScanRecord, Screening, ServiceStatus, TimeFilter
from .service import Service
from .store import StorageError
from .uploads import RefusalError, UploadReader

_MAX_NAME_LENGTH = 1000
_MAX_BODY_BYTES = 4096  # of a request other than an upload
_MAX_JPEG_EDGE = 65500
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
# The handler reads the request itself, to enforce its limits, so FastAPI cannot infer this part of the document.
_DETECT_REQUEST = {
    "parameters": [
        {"name": "file_name", "in": "query", "schema": {"type": "string"}, "description": "A label for the record"}
    ],
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY_SCHEMA}}},
            "application/octet-stream": {"schema": _BINARY_SCHEMA},
        },
    },
}
_DETECT_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": ScanRecord, "description": f"Verdict `unread`: {cause}"}
    for status, cause in {
        400: "a malformed form",
        408: "the upload was too slow",
        413: "the upload is too large",
        422: "the image is unreadable",
        500: "the detector failed",
        503: "the service is overloaded",
    }.items()
}
_DETECT_ERRORS[507] = {"description": "Verdict `unread`: the record could not be written"}

ScanId = Annotated[int, Path(ge=1, le=MAX_INTEGER)]


class PageQuery(ScanFilter):
    limit: int = Field(100, ge=1, le=MAX_INTEGER)


class DatasetQuery(TimeFilter):
    format: str = Field("coco", pattern=f"^({'|'.join(OUTPUT_FORMATS)})$")


class ReviewRequest(BaseModel):
    review: Review


class AcknowledgeRequest(BaseModel):
    verdict: Literal["alarm", "unread"]
    last_id: int = Field(ge=1, le=MAX_INTEGER, description="Scans with a higher id stay pending")


def add_detect_route(router: APIRouter, service: Service) -> None:
    reader = UploadReader(service.settings)

    def check_queue() -> None:
        if service.screener.job_count >= service.settings.max_queue:
            message = f"the service is overloaded: {service.settings.max_queue} scans are already queued"
            raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def create_response(file_name: str, content: bytes, screening: Screening, status: int | None = None) -> Response:
        """Record the verdict first: one that is not on record is never given."""
        try:
            record = service.record_upload(file_name[:_MAX_NAME_LENGTH], screening, content)
        except StorageError as error:
            body = {"verdict": "unread", "detections": [], "error": str(error)}
            return JSONResponse(body, HTTPStatus.INSUFFICIENT_STORAGE)
        if screening.error is None:
            return JSONResponse(record)
        default = HTTPStatus.INTERNAL_SERVER_ERROR if screening.is_server_error else HTTPStatus.UNPROCESSABLE_CONTENT
        headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None
        return JSONResponse(record, status or default, headers)

    @router.post("/v1/detect", response_model=ScanRecord, responses=_DETECT_ERRORS, openapi_extra=_DETECT_REQUEST)
    async def screen_upload(request: Request) -> Response:
        """Screen one image, sent as the request body or as the only file of a form, and record the verdict."""
        given_name = request.query_params.get("file_name")
        file_name = given_name or "upload"
        try:
            check_queue()
            async with reader.receive_upload(request) as upload:
                file_name = given_name or upload.file_name or file_name
                check_queue()
                on_result = partial(create_response, file_name, upload.content)
                return await asyncio.wrap_future(service.screener.submit_scan(upload.content, on_result))
        except RefusalError as refusal:
            service.metrics.refusals.labels(refusal.status.value).inc()
            return await asyncio.to_thread(create_response, file_name, b"", Screening([], str(refusal)), refusal.status)


def add_scan_routes(router: APIRouter, service: Service) -> None:
    store = service.store
    decode_slots = threading.Semaphore(2)  # bounds the memory and the CPU that viewing takes from screening

    @router.get("/v1/scans", response_model=ScanPage)
    def list_scans(query: Annotated[PageQuery, Query()]) -> Response:
        """Records, newest first. For the next page, repeat the request with `before` set to `next_before`."""
        return StreamingResponse(iter_json_page(store, query, query.limit), media_type="application/json")

    @router.get("/v1/scans/{scan_id}")
    def get_scan(scan_id: ScanId) -> ScanRecord:
        record = store.get_scan(scan_id)
        if record is None:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no scan with id {scan_id}")
        return record

    @router.get("/v1/scans/{scan_id}/image", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    def get_image(scan_id: ScanId) -> Response:
        """The scan as the model read it: upright, in 8-bit color, without boxes."""
        if not get_scan(scan_id)["has_image"]:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"no image is stored for scan {scan_id}")
        with decode_slots:
            try:
                image = read_image(store.get_image_path(scan_id), store.get_bit_depth(scan_id))
            except UnreadableImageError as error:
                raise HTTPException(HTTPStatus.NOT_FOUND, error.cause) from None
            kind, options = ("jpeg", _JPEG_OPTIONS) if max(image.shape) <= _MAX_JPEG_EDGE else ("png", ())
            return Response(cv2.imencode(f".{kind}", image, options)[1].tobytes(), media_type=f"image/{kind}")

    @router.put("/v1/scans/{scan_id}/review", max_body_size=_MAX_BODY_BYTES)
    def review_scan(scan_id: ScanId, body: ReviewRequest) -> ScanRecord:
        """Confirm, dismiss or acknowledge an alarm, or acknowledge an unread scan. `pending` undoes a review."""
        verdict = get_scan(scan_id)["verdict"]
        if verdict == "clear" or (verdict == "unread" and body.review in ("confirmed", "dismissed")):
            raise HTTPException(HTTPStatus.CONFLICT, f"scan {scan_id} is {verdict}, so it cannot be {body.review}")
        store.set_review(scan_id, body.review)
        return get_scan(scan_id)

    @router.post("/v1/scans/acknowledge", max_body_size=_MAX_BODY_BYTES)
    def acknowledge_scans(body: AcknowledgeRequest) -> dict[str, int]:
        """Acknowledge every pending scan with one verdict, as after a backlog or a scanner fault."""
        return {"count": store.acknowledge_pending(body.verdict, body.last_id)}


def add_export_routes(router: APIRouter, service: Service) -> None:
    def create_download(chunks: Any, file_name: str, media_type: str) -> Response:
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
        return StreamingResponse(chunks, headers=headers, media_type=media_type)

    def create_archive(review: Review, query: TimeFilter, label_format: str | None) -> Response:
        try:
            archive = ScanArchive(service.store, ScanFilter(review=review, since=query.since), label_format)
        except InputError as error:
            raise HTTPException(HTTPStatus.CONFLICT, str(error)) from None
        except OSError as error:
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, f"the export failed: {error.strerror}") from None
        if not archive.image_count:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no {review} alarm with a stored image")
        response = create_download(archive.iter_zip(), f"{review}.zip", "application/zip")
        response.headers["X-Missing-Images"] = str(archive.missing_count)
        return response

    @router.get("/v1/scans.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
    def export_records(query: Annotated[ScanFilter, Query()]) -> Response:
        """Every matching record, newest first."""
        return create_download(iter_csv(service.store.iter_scans(query)), "scans.csv", "text/csv")

    zip_responses: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}

    @router.get("/v1/exports/dismissed.zip", response_class=Response, responses=zip_responses)
    def export_dismissed(query: Annotated[TimeFilter, Query()]) -> Response:
        """The original files of the dismissed alarms, to train on as clean scans."""
        return create_archive("dismissed", query, None)

    @router.get("/v1/exports/confirmed.zip", response_class=Response, responses=zip_responses)
    def export_confirmed(query: Annotated[DatasetQuery, Query()]) -> Response:
        """The confirmed alarms as a labelled set, whose boxes are the model's detections."""
        return create_archive("confirmed", query, query.format)


def add_monitoring_routes(router: APIRouter, service: Service) -> None:
    @router.get("/v1/status")
    def get_status() -> ServiceStatus:
        """What the operator's page shows."""
        return service.get_status()

    @router.get("/healthz", responses={503: {"description": "`/v1/status` lists the problems"}})
    async def check_health() -> Response:
        """Needs no token."""
        if service.health.get_problems():
            return JSONResponse({"status": "failing"}, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse({"status": "ok"})

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def get_metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
