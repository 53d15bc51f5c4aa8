"""Properties of a whole process: its imports, its threads and its exit."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from crowd_yolo_mmdet import Detector

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="the deploy extra is not installed")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses fork, affinity masks or /proc")


@pytest.fixture
def run_program(pytestconfig):
    def run(code, *arguments):
        command = [sys.executable, "-c", f"import os, sys\nfrom crowd_yolo_mmdet import Detector\n{code}", *arguments]
        return subprocess.run(command, cwd=pytestconfig.rootpath, timeout=300).returncode

    return run


def test_an_export_and_a_reopened_checkpoint_need_no_torch_and_no_telemetry(trained, exported, run_program):
    Detector(trained.model, device="cpu")
    code = """
for model in sys.argv[2:]:
    assert len(Detector(model, device="cpu")(sys.argv[1]))
assert "torch" not in sys.modules and not sys.modules["openvino_telemetry"]
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    assert run_program(code, trained.images[0], exported, trained.model) == 0


@needs_linux
@pytest.mark.parametrize("runtime", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)])
def test_a_forked_child_exits_whether_or_not_it_detects(trained, exported, run_program, runtime):
    code = """
import cv2, signal
detector = Detector(sys.argv[1], runtime=sys.argv[2])
images = [cv2.resize(cv2.imread(sys.argv[3]), (900, 900)), sys.argv[3]] * 2  # large enough for OpenCV's threads
def detect():
    return [detections.names for detections in (detector(images[0]), *detector(images))]
expected = detect()
assert expected[-1]
for child_detects in (False, True):
    if not (child := os.fork()):
        signal.alarm(100)
        sys.exit(child_detects and detect() != expected)
    assert os.waitpid(child, 0)[1] == 0
assert detect() == expected
del detector  # OpenVINO keeps its idle threads
if not (child := os.fork()):
    signal.alarm(100)
    sys.exit(Detector(sys.argv[1], runtime=sys.argv[2])(sys.argv[3]).names != expected[-1])
assert os.waitpid(child, 0)[1] == 0
"""
    assert run_program(code, exported, runtime, trained.images[0]) == 0


@needs_linux
def test_one_permitted_core_starts_no_worker_threads(trained, exported, run_program):
    code = f"""
os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
from crowd_yolo_mmdet.export.runtime import import_without_telemetry
import_without_telemetry("onnxruntime")
thread_count = len(os.listdir("/proc/self/task"))
detector = Detector(sys.argv[1])
assert detector.concurrency == 1 and len(os.listdir("/proc/self/task")) == thread_count
"""
    assert run_program(code, exported) == 0


@needs_openvino
def test_a_signal_does_not_crash_a_program_that_has_replaced_its_detector(exported, run_program):
    code = """
import gc, signal
detectors = [Detector(sys.argv[1], runtime="openvino") for _ in range(2)]
while detectors:
    del detectors[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
signal.raise_signal(signal.SIGINT)
"""
    assert run_program(code, exported) == 7
