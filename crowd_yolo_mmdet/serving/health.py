"""The current problems of the service, which fail `/healthz` and show on the operator's page."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .records import escape_surrogates

logger = logging.getLogger(__name__)


class Health:
    """Thread-safe. Each component has at most one problem, which is logged when it starts and when it ends."""

    def __init__(self, stall_timeout: float = 60) -> None:
        self._stall_timeout = stall_timeout
        self._problems: dict[str, str] = {}
        self._operations: dict[object, tuple[str, float]] = {}

    def set_problem(self, component: str, message: str) -> None:
        message = escape_surrogates(message)
        if self._problems.get(component) != message:
            self._problems[component] = message
            logger.warning("%s", message)

    def clear_problem(self, component: str) -> None:
        if message := self._problems.pop(component, None):
            logger.info("Resolved: %s", message)

    @contextmanager
    def track_operation(self, description: str) -> Iterator[None]:
        """Report a problem while the block has run for over `stall_timeout` seconds, as on a hung network share."""
        key = object()
        self._operations[key] = (description, time.monotonic())
        try:
            yield
        finally:
            del self._operations[key]

    def get_problems(self) -> list[str]:
        deadline = time.monotonic() - self._stall_timeout
        stalled = {description for description, start in self._operations.copy().values() if start < deadline}
        stalls = [f"{description} has not finished in {self._stall_timeout:g} seconds" for description in stalled]
        return sorted([*self._problems.copy().values(), *stalls])
