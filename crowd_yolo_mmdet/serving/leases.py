"""Asking the kernel whether a file is open for writing."""

import os
import signal
import sys
from functools import cache
from pathlib import Path


def is_open_for_writing(path: Path) -> bool | None:
    """Linux refuses a read lease on such a file.

    None if that cannot be checked: on another system, on a network share, or for a file of another user.
    """
    if sys.platform != "linux" or not path.is_file():
        return None
    import fcntl

    try:
        if _is_network_device(path.stat().st_dev):
            return None
        with path.open("rb", buffering=0) as file:
            # A writer that breaks the lease before the file is closed causes a signal; the default, SIGIO, is fatal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


@cache
def _is_network_device(device: int) -> bool:
    """NFS and SMB clients also refuse a lease whenever the server has not delegated the file."""
    device_field = b"%d:%d" % (os.major(device), os.minor(device))
    return any(
        line.split()[2] == device_field and line.partition(b" - ")[2].startswith((b"nfs", b"cifs", b"smb"))
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines()
    )
