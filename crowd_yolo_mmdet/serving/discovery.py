"""Finding the new and changed files under the watched directory."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import watchfiles

from ..io.discovery import is_ignored_directory
from .health import Health
from .store import ScanStore

logger = logging.getLogger(__name__)

_MIN_RESCAN_INTERVAL = 0.5  # seconds
_RESCAN_CPU_FRACTION = 0.05  # of one core
_NOTIFICATION_RETRY_INTERVAL = 5  # seconds


def stat_file(path: str) -> os.stat_result:
    """The status of a link's target, or of the link itself if it dangles."""
    try:
        return os.stat(path)  # noqa: PTH116 (a Path for each file doubles the cost of a rescan)
    except OSError:
        return os.lstat(path)


def get_signature(status: os.stat_result) -> str:
    """The change time catches a replacement that keeps the size and the modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class FileDiscovery:
    """Calls `on_file(path, relative_name)` for each file whose signature differs from the stored one.

    Periodic rescans guarantee that every file is found. Change notifications only make that quicker: network shares
    do not send them, and the kernel drops them under load.
    """

    def __init__(
        self, root: Path, store: ScanStore, health: Health, on_file: Callable[[str, str], None], stop: threading.Event
    ) -> None:
        self._root = root
        self._store = store
        self._health = health
        self._on_file = on_file
        self._stop = stop

    def run_rescans(self) -> None:
        while not self._stop.is_set():
            start_time = time.thread_time()
            errors = self._scan_tree(self._root)
            if errors:
                others = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
                message = f"files cannot be screened in {errors[0].filename}: {errors[0].strerror}{others}"
                self._health.set_problem("watched directory", message)
            else:
                self._health.clear_problem("watched directory")
            self._stop.wait(max(_MIN_RESCAN_INTERVAL, (time.thread_time() - start_time) / _RESCAN_CPU_FRACTION))

    def run_notifications(self) -> None:
        while not self._stop.is_set():
            try:
                for changes in watchfiles.watch(
                    self._root,
                    watch_filter=None,
                    debounce=50,
                    step=20,
                    stop_event=self._stop,
                    force_polling=False,
                    ignore_permission_denied=True,
                ):
                    for path in sorted({path for change, path in changes if change != watchfiles.Change.deleted}):
                        self._handle_notification(Path(path))
            except (OSError, RuntimeError) as error:  # such as the inotify limit, or a name that is not UTF-8
                logger.debug("Change notifications failed, and rescans continue: %s", error)
                self._stop.wait(_NOTIFICATION_RETRY_INTERVAL)

    def _handle_notification(self, path: Path) -> None:
        is_directory = path.is_dir()
        directory = path if is_directory else path.parent
        if path == self._root or directory.is_relative_to(self._store.directory):
            return
        # Paths through a link are left to the rescans, which give each file one name.
        if directory.resolve() != directory or any(map(is_ignored_directory, directory.relative_to(self._root).parts)):
            return
        if is_directory:
            self._scan_tree(path)
        else:
            self._on_file(str(path), path.relative_to(self._root).as_posix())

    def _scan_tree(self, directory: Path) -> list[OSError]:
        """Report the changed files under `directory`, oldest first. Returns the errors of what could not be listed."""
        errors: list[OSError] = []
        changed_files = []
        for path, relative_name, status in self._walk_files(directory, errors):
            stored = self._store.get_watched_file(os.fsencode(path))
            if stored is None or stored.signature != get_signature(status):
                changed_files.append((status.st_mtime_ns, path, relative_name))
        for _, path, relative_name in sorted(changed_files):
            self._on_file(path, relative_name)
        return errors

    def _walk_files(self, top: Path, errors: list[OSError]) -> Iterator[tuple[str, str, os.stat_result]]:
        """Each directory is listed once under its real path, however many links lead to it."""
        visited = {self._store.directory}
        queue = deque([(top, "".join(f"{part}/" for part in top.relative_to(self._root).parts))])
        while queue and not self._stop.is_set():
            directory, prefix = queue.popleft()
            if directory in visited:
                continue
            visited.add(directory)
            try:
                with self._health.track_operation("listing the watched directory"), os.scandir(directory) as entries:
                    for entry in entries:
                        if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                            try:
                                yield entry.path, prefix + entry.name, stat_file(entry.path)
                            except FileNotFoundError:
                                continue
                        elif not is_ignored_directory(entry.name):
                            # Links go last, so that a file is named by its real directory where it has one.
                            enqueue = queue.append if entry.is_symlink() else queue.appendleft
                            enqueue((Path(entry).resolve(), f"{prefix}{entry.name}/"))
            except OSError as error:
                if directory == top or not isinstance(error, FileNotFoundError):
                    errors.append(error)
