"""The number of CPUs that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def _read_quota(directory: Path) -> float:
    """Return the CPU quota of one cgroup in cores, or infinity if it has none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError):
            quota, period = " ".join((directory / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def _list_cgroup_directories() -> list[Path]:
    """Return this process's CPU cgroups and their ancestors, since the quota of any of them applies."""
    directories = []
    with suppress(OSError):
        for line in _MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                mount = _CGROUP_ROOT / "cpu" if controllers else _CGROUP_ROOT
                directories += [mount / ancestor for ancestor in (group, *group.parents)]
    return directories


def get_cpu_count() -> int:
    """Return the number of CPUs in the process's affinity mask, capped by its container's quota rounded up."""
    return math.ceil(min([os.process_cpu_count() or 1, *map(_read_quota, _list_cgroup_directories())]))
