"""The ASGI application: the routes, the operator's page, and one JSON format for errors."""

from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from noto_cjk_sans_jp_regular import FONT_PATH
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from .. import __version__
from .routes import add_detect_route, add_export_routes, add_monitoring_routes, add_scan_routes
from .security import AccessControlMiddleware
from .service import Service
from .store import StorageError

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_app(service: Service) -> ASGIApp:
    app = FastAPIOffline(
        title="Crowd-YOLO",
        version=__version__,
        summary="Finds restricted items in X-ray scans. Only status 200 with the verdict `clear` clears a parcel.",
        redoc_url=None,
        static_url="/static/swagger",
        swagger_ui_parameters={"validatorUrl": None},
    )
    for add_routes in (add_detect_route, add_scan_routes, add_export_routes, add_monitoring_routes):
        add_routes(app.router, service)

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    @app.get("/static/cjk-font.otf", include_in_schema=False)
    async def get_font() -> FileResponse:
        return FileResponse(FONT_PATH)

    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    _add_error_handlers(app)
    if service.settings.token is not None:  # this gives the OpenAPI page its Authorize button
        schema = app.openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return AccessControlMiddleware(app, service.settings.token)


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        message = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        return JSONResponse({"error": message}, HTTPStatus.UNPROCESSABLE_CONTENT)

    @app.exception_handler(StorageError)
    async def handle_storage_error(_: Request, error: StorageError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, HTTPStatus.INSUFFICIENT_STORAGE)
