import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.export.metadata import write_onnx_card
from crowd_yolo_mmdet.serving.server import create_server, open_listener
from crowd_yolo_mmdet.serving.service import Service
from crowd_yolo_mmdet.serving.settings import ServiceSettings, WatchTimeouts
from tests.serving.helpers import MARKUP, STORED_DIRECTORY, Client, wait_until


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """An export with a calibration, in which the class `scissors` is renamed to HTML."""
    source = STORED_DIRECTORY / "model.onnx"
    card = Detector(source).card
    classes = tuple(MARKUP if name == "scissors" else name for name in card.classes)
    calibration = {"method": "measured", "false_alarm_rate": 0.05, "observed_rate": 0.04}
    path = tmp_path_factory.mktemp("serving") / "line.onnx"
    write_onnx_card(source, path, replace(card, classes=classes, threshold=0.5, calibration=calibration))
    return path


@pytest.fixture(scope="session")
def detector(model_path):
    return Detector(model_path)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def start_service(model_path, detector, tmp_path):
    """Starts the real server in a thread, and returns a client with the attributes `service` and `stop`."""

    def start(detector=detector, **options):
        defaults = {
            "port": 0,
            "records_directory": tmp_path / "records",
            "watch_timeouts": WatchTimeouts(complete=0.05, incomplete=0.2),
        }
        settings = ServiceSettings(**defaults | options)
        stack = all_stacks.enter_context(ExitStack())
        listener = stack.enter_context(open_listener(settings))
        service = stack.enter_context(closing(Service(detector, model_path, settings)))
        server = create_server(service)
        client = Client(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(client.close)
        client.service = service
        client.stop = stack.close
        return client

    with ExitStack() as all_stacks:
        yield start


@pytest.fixture
def client(start_service):
    return start_service()


@pytest.fixture
def start_process(model_path, tmp_path, pytestconfig):
    """Runs `crowd-yolo serve` in `tmp_path`, and returns a client with the attributes `process` and `log_lines`."""

    def start(*arguments, environment=None):
        command = [sys.executable, pytestconfig.rootpath / "tools/serve.py", model_path, "--port", "0", *arguments]
        inherited = {name: value for name, value in os.environ.items() if name != "CROWD_YOLO_TOKEN"}
        # The log is a pipe, which a limit on file size does not affect.
        process = subprocess.Popen(
            command, cwd=tmp_path, env=inherited | (environment or {}), stderr=subprocess.PIPE, text=True
        )
        log_lines = []
        reader = threading.Thread(target=log_lines.extend, args=(process.stderr,))
        reader.start()
        stack.enter_context(process)
        stack.callback(reader.join)
        stack.callback(process.kill)

        def find_port():
            assert process.poll() is None, "".join(log_lines)
            return re.search(r"Serving at http://127.0.0.1:(\d+)", "".join(log_lines))

        client = stack.enter_context(Client(int(wait_until(find_port)[1])))
        client.process = process
        client.log_lines = log_lines
        return client

    with ExitStack() as stack:
        yield start
