"""The data that the service stores and returns. The OpenAPI document is generated from these types."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field

Verdict = Literal["alarm", "clear", "unread"]
Review = Literal["pending", "confirmed", "dismissed", "acknowledged"]
Source = Literal["http", "watch"]
MAX_INTEGER = 2**63 - 1  # in SQLite


class Detection(TypedDict):
    category: str
    score: float
    bbox: Annotated[list[float], Field(description="x, y, width and height, in pixels of the upright image")]
    oriented_box: NotRequired[Annotated[list[float], Field(description="center x, center y, length, width, degrees")]]


class ScanRecord(TypedDict):
    """One verdict."""

    id: int
    time: str
    source: Source
    file_name: str
    verdict: Verdict
    detections: list[Detection]
    error: Annotated[str | None, Field(description="Why the scan is unread")]
    model: str
    model_sha256: str
    thresholds: dict[str, float]
    review: Annotated[Review | None, Field(description="Null for a clear scan")]
    review_time: str | None
    has_image: bool


class ScanPage(TypedDict):
    scans: list[ScanRecord]
    next_before: Annotated[int | None, Field(description="The `before` of the next page; null on the last page")]


class AlarmRate(TypedDict):
    alarm_count: int
    scan_count: int
    calibrated: Annotated[float | None, Field(description="Null if these thresholds have no known false alarm rate")]
    is_estimate: bool


class ServiceStatus(TypedDict):
    """Everything that the operator's page shows."""

    time: str
    model: str
    problems: list[str]
    pending_counts: dict[str, int]
    pending: Annotated[list[ScanRecord], Field(description="The oldest scans that await a review, oldest first")]
    recent: Annotated[list[ScanRecord], Field(description="Newest first")]
    alarm_rate: AlarmRate
    waiting_file_count: int
    label_formats: list[str]


class TimeFilter(BaseModel):
    """Selects records. An unknown field is an error, so that a misspelled filter does not select everything."""

    model_config = ConfigDict(extra="forbid")

    since: datetime | None = Field(default=None, description="Scans from this time on; UTC unless it has an offset")


class ScanFilter(TimeFilter):
    verdict: Verdict | None = None
    review: Review | None = None
    before: int | None = Field(default=None, ge=1, le=MAX_INTEGER, description="Scans with a lower id")


@dataclass(frozen=True)
class ModelInfo:
    """What a record says about the model that gave its verdict."""

    name: str
    sha256: str
    thresholds: dict[str, float]  # of every class, in the model's order
    bit_depth: int


@dataclass(frozen=True)
class Screening:
    """The outcome for one scan, before it is recorded."""

    detections: list[Detection]
    error: str | None = None
    is_server_error: bool = False  # the cause is in the service, not in the image

    @property
    def verdict(self) -> Verdict:
        if self.error is not None:
            return "unread"
        return "alarm" if self.detections else "clear"


@dataclass(frozen=True)
class WatchedFile:
    """The state of a file in the watched directory when it was last processed; see the `watched_files` table."""

    path: bytes
    signature: str
    content_size: int
    content_sha256: bytes
    scan_id: int | None = None


def format_time(time: datetime) -> str:
    """ISO 8601 in UTC with a fixed width, so that text order is time order. A naive `time` is taken as UTC."""
    utc_time = time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    return f"{utc_time.isoformat(timespec='milliseconds')}Z"


def escape_surrogates(text: str) -> str:
    r"""Valid Unicode for a file name or a message: a byte that is not UTF-8 is written as `\xNN`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
