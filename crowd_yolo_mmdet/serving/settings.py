"""The options of the service, with their defaults."""

from dataclasses import dataclass, field
from pathlib import Path

MEGABYTE = 10**6
GIGABYTE = 10**9
TOKEN_VARIABLE = "CROWD_YOLO_TOKEN"


@dataclass(frozen=True, kw_only=True)
class WatchTimeouts:
    """Seconds for which a watched file must stay unchanged before its verdict is recorded."""

    complete: float = 0.25
    incomplete: float = 5  # the file is unreadable, or has a block of zeros that its writer may still fill
    in_progress: float = 60  # such a file is also open for writing; or any file has a temporary name


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """See docs/serving.md for each option."""

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    watch_directory: Path | None = None
    records_directory: Path = Path("crowd-yolo-records")
    keep_days: float = 30
    keep_gb: float = 5
    keep_clear_count: int = 1000
    max_upload_mb: float = 64
    max_queue: int = 64
    request_timeout: float = 30  # seconds for a request to arrive in full
    watch_timeouts: WatchTimeouts = WatchTimeouts()
