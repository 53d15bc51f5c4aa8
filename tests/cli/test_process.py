import subprocess
import sys

SCRIPT = """
import atexit, sys, threading
from crowd_yolo_mmdet.cli.process import exit_process

class Sentinel:
    def __del__(self):
        print("torn down")

sentinel = Sentinel()
sys.modules["torch"] = sys
atexit.register(print, "handler", end="")
threading.Timer(0.1, print, ["thread"]).start()
exit_process(3)
"""


def test_a_quick_exit_joins_threads_runs_handlers_and_flushes(pytestconfig, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    completed = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (completed.returncode, completed.stdout, completed.stderr) == (3, "thread\nhandler", "")
