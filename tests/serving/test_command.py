"""`crowd-yolo serve` as a process, with real signals."""

import re
import shlex
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from crowd_yolo_mmdet.cli import build_parser, main
from tests.serving.helpers import ALARM_SCAN, BROKEN_SCAN, CLEAR_SCAN, TIMEOUT, TOKEN, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="inspects or limits another process")


def test_each_file_has_one_record_after_kills(start_process, inbox, tmp_path):
    expected = [("broken.png", "unread")]
    (inbox / "broken.png").write_bytes(BROKEN_SCAN)

    def write_scans(count):
        for index in range(len(expected), len(expected) + count):
            (inbox / f"{index:03}.png").write_bytes(CLEAR_SCAN if index % 2 else ALARM_SCAN)
            expected.append((f"{index:03}.png", "clear" if index % 2 else "alarm"))

    def count_records():
        with closing(sqlite3.connect(tmp_path / "crowd-yolo-records/scans.sqlite")) as database:
            return database.execute("SELECT count(*) FROM scans").fetchone()[0]

    record_count = 0
    for _ in range(2):
        write_scans(120)
        client = start_process("--watch", "inbox")
        wait_until(lambda previous=record_count: count_records() > previous)
        client.process.kill()
        client.process.wait()
        record_count = count_records()
    write_scans(5)
    client = start_process("--watch", "inbox")
    assert client.wait_for_scans(len(expected)) == sorted(expected)
    stored_ids = sorted(int(path.name) for path in (tmp_path / "crowd-yolo-records/.images").iterdir())
    assert stored_ids == sorted(scan["id"] for scan in client.list_scans())


@linux_only
def test_full_disk_gives_no_verdict_and_loses_no_file(start_process, inbox):
    import resource

    client = start_process("--watch", "inbox")
    limits = resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    (inbox / "a.png").write_bytes(ALARM_SCAN)
    wait_until(lambda: any("records cannot be written" in problem for problem in client.get_status()["problems"]))
    response = client.post_scan(CLEAR_SCAN)
    assert (response.status_code, response.json()["verdict"]) == (507, "unread")
    assert client.get("/healthz").status_code == 503
    resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, limits)
    assert client.wait_for_scans(1) == [("a.png", "alarm")]
    assert client.post_scan(CLEAR_SCAN).status_code == 200
    wait_until(lambda: client.get("/healthz").status_code == 200)


@linux_only
def test_service_runs_without_torch_keeps_its_token_secret_and_stops_cleanly(start_process, inbox, tmp_path):
    client = start_process("--watch", "inbox", "--score-thr", "0.7", environment={"CROWD_YOLO_TOKEN": TOKEN})
    assert client.post_scan(ALARM_SCAN).status_code == 401
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    record = client.post_scan(ALARM_SCAN).json()
    assert len(record["detections"]) == 1
    client.put_review(record["id"], "confirmed")
    for path in ("/v1/exports/confirmed.zip", "/v1/scans/1/image", "/v1/status", "/metrics", "/openapi.json"):
        assert TOKEN.encode() not in client.get(path).raise_for_status().content
    assert "libtorch" not in Path(f"/proc/{client.process.pid}/maps").read_text()
    client.process.terminate()
    assert client.process.wait(TIMEOUT) == 0
    assert [path.name for path in (tmp_path / "crowd-yolo-records").glob("scans.*")] == ["scans.sqlite"]
    assert not [line for line in client.log_lines if TOKEN in line or "Traceback" in line]


def test_startup_errors_name_their_cause(client, model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CROWD_YOLO_TOKEN", raising=False)
    cases = {
        "--watch missing is not a directory": ["--watch", "missing"],
        f"cannot listen on --host 127.0.0.1, --port {client.port}": ["--port", str(client.port)],
        "another service is using": ["--port", "0", "--records", "records"],
        "at least 16": ["--port", "0", "--token", "short"],
    }
    for message, arguments in cases.items():
        assert main(["serve", str(model_path), *arguments]) == 1
        assert message in capsys.readouterr().err
    monkeypatch.setattr("socket.create_server", lambda *args, **kwargs: pytest.fail("the port was opened"))
    assert main(["serve", str(model_path), "--host", "0.0.0.0"]) == 1
    assert "needs a token" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert main(["serve", str(model_path)]) == 1
    assert 'pip install ".[serve]"' in capsys.readouterr().err
    assert not (tmp_path / "crowd-yolo-records").exists()


@pytest.mark.parametrize("page", ["deployment.md", "serving.md"])
def test_documented_commands_parse(page, pytestconfig):
    commands = re.findall(r"^crowd-yolo (.*)", (pytestconfig.rootpath / "docs" / page).read_text("utf-8"), re.MULTILINE)
    assert commands
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))
