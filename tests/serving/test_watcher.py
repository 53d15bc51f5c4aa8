import os
import shutil
import sys

import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.serving.health import Health
from crowd_yolo_mmdet.serving.settings import WatchTimeouts
from tests.serving.helpers import ALARM_IMAGE, ALARM_SCAN, BROKEN_SCAN, CLEAR_SCAN, TIMEOUT, encode_image, wait_until

NEVER = TIMEOUT * 10


def wait_for_attempts(client, count):
    """Wait until the detector has been run `count` times, whether or not that gave a record."""
    registry = client.service.metrics.registry
    wait_until(lambda: registry.get_sample_value("crowd_yolo_screening_seconds_count") >= count)


def screen_marker_file(client, inbox):
    """Wait for one more file's record. By then, the watcher has had the time to process earlier changes."""
    name = f"marker{len(client.list_scans())}.png"
    (inbox / name).write_bytes(CLEAR_SCAN)
    wait_until(lambda: (name, "clear") in client.list_verdicts())
    return [entry for entry in client.list_verdicts() if not entry[0].startswith("marker")]


def snapshot_files(directory):
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_size) for path in directory.rglob("*")}


@pytest.mark.parametrize("has_notifications", [True, False])
def test_every_scan_gets_one_record_and_no_file_is_modified(start_service, inbox, monkeypatch, has_notifications):
    if not has_notifications:
        monkeypatch.setattr("watchfiles.watch", lambda *args, stop_event, **kwargs: [set()] * stop_event.wait())
    (inbox / "early.png").write_bytes(ALARM_SCAN)
    client = start_service(watch_directory=inbox)
    client.wait_for_scans(1)
    (inbox / "day/hour").mkdir(parents=True)
    (inbox / ".snapshots").mkdir()
    (inbox / "latest").symlink_to("day")
    (inbox / "day/loop").symlink_to("..")
    files = {
        "day/hour/early.png": CLEAR_SCAN,
        "IM0001": ALARM_SCAN,
        "broken.png": BROKEN_SCAN,
        "empty.jpg": b"",
        os.fsdecode(b"caf\xe9.png"): CLEAR_SCAN,
        "notes.txt": b"not a scan",
        ".snapshots/old.png": ALARM_SCAN,
    }
    for name, content in files.items():
        (inbox / name).write_bytes(content)
    (inbox / "dangling.png").symlink_to("missing.png")
    os.mkfifo(inbox / "pipe.png")
    before = snapshot_files(inbox)
    expected = [
        ("IM0001", "alarm"),
        ("broken.png", "unread"),
        ("caf\\xe9.png", "clear"),
        ("dangling.png", "unread"),
        ("day/hour/early.png", "clear"),
        ("early.png", "alarm"),
        ("empty.jpg", "unread"),
        ("pipe.png", "unread"),
    ]
    assert client.wait_for_scans(len(expected)) == expected
    assert snapshot_files(inbox) == before
    assert 'skipped_files_total{reason="not_a_scan"} 1.0' in client.get("/metrics").text
    client.stop()
    client = start_service(watch_directory=inbox)
    assert screen_marker_file(client, inbox) == expected


def test_partial_file_is_screened_when_it_is_complete(start_service, inbox):
    client = start_service(watch_directory=inbox, watch_timeouts=WatchTimeouts(complete=0.05, incomplete=NEVER))
    content = encode_image(ALARM_IMAGE, "JPEG", quality=95)
    for attempt_count, size in enumerate((0, 700, len(content) - 100), 1):
        (inbox / "slow.jpg").write_bytes(content[:size])
        wait_for_attempts(client, attempt_count)
    assert client.list_scans() == []
    (inbox / "slow.jpg").write_bytes(content)
    assert client.wait_for_scans(1) == [("slow.jpg", "alarm")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_preallocated_file_waits_for_its_writer_to_close_it(start_service, inbox):
    timeouts = WatchTimeouts(complete=0.05, incomplete=0, in_progress=NEVER)
    client = start_service(watch_directory=inbox, watch_timeouts=timeouts)
    content = encode_image(ALARM_IMAGE, "BMP")
    with (inbox / "open.bmp").open("wb", buffering=0) as file:
        file.write(content[:10_000] + bytes(9000) + content[19_000:])
        wait_for_attempts(client, 1)
        assert screen_marker_file(client, inbox) == []
        file.seek(0)
        file.write(content)
    assert ("open.bmp", "alarm") in client.wait_for_scans(2)
    assert len(client.list_scans()) == 2


def test_temporary_names_wait_for_the_rename(start_service, inbox):
    client = start_service(watch_directory=inbox, watch_timeouts=WatchTimeouts(complete=0.05, in_progress=NEVER))
    renames = {"a.png.part": "a.png", ".b.png.X7kq2L": "b.png"}
    for name in renames:
        (inbox / name).write_bytes(ALARM_SCAN)
    assert screen_marker_file(client, inbox) == []
    for name, final_name in renames.items():
        (inbox / name).rename(inbox / final_name)
    assert client.wait_for_scans(3) == [("a.png", "alarm"), ("b.png", "alarm"), ("marker0.png", "clear")]


def test_abandoned_temporary_file_is_screened(start_service, inbox):
    (inbox / "a.tmp").write_bytes(ALARM_SCAN)
    client = start_service(watch_directory=inbox, watch_timeouts=WatchTimeouts(complete=0.05, in_progress=0.2))
    assert client.wait_for_scans(1) == [("a.tmp", "alarm")]


def test_file_completed_after_the_timeout_replaces_its_unread_record_unless_acknowledged(start_service, inbox):
    client = start_service(watch_directory=inbox)
    for name in ("late.png", "seen.png", "other.png"):
        (inbox / name).write_bytes(BROKEN_SCAN)
    client.wait_for_scans(3)
    client.put_review(next(s["id"] for s in client.list_scans() if s["file_name"] == "seen.png"), "acknowledged")
    for name, content in {"late.png": ALARM_SCAN, "seen.png": ALARM_SCAN, "other.png": CLEAR_SCAN}.items():
        (inbox / "next.tmp").write_bytes(content)
        (inbox / "next.tmp").replace(inbox / name)
    assert client.wait_for_scans(5) == [
        ("late.png", "alarm"),
        ("other.png", "clear"),
        ("other.png", "unread"),
        ("seen.png", "alarm"),
        ("seen.png", "unread"),
    ]
    assert len(list(client.service.store.get_image_path(1).parent.iterdir())) == 5


def test_replaced_file_is_a_new_scan_but_a_touched_one_is_not(start_service, inbox):
    path = inbox / "current.png"
    path.write_bytes(CLEAR_SCAN.ljust(len(ALARM_SCAN), b"x"))
    client = start_service(watch_directory=inbox)
    client.wait_for_scans(1)
    path.touch()
    path.chmod(0o600)
    assert screen_marker_file(client, inbox) == [("current.png", "clear")]
    status = path.stat()
    with path.open("r+b") as file:  # the same inode, size and modification time
        file.write(ALARM_SCAN)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert client.wait_for_scans(3)[:2] == [("current.png", "alarm"), ("current.png", "clear")]


def test_missing_directory_is_a_problem_until_it_returns(start_service, inbox):
    (inbox / "a.png").write_bytes(ALARM_SCAN)
    client = start_service(watch_directory=inbox)
    client.wait_for_scans(1)
    offline = inbox.rename(inbox.with_name("offline"))
    wait_until(lambda: client.get("/healthz").status_code == 503)
    assert str(inbox) in client.get_status()["problems"][0]
    (offline / "b.png").write_bytes(CLEAR_SCAN)
    shutil.copytree(offline, inbox)
    assert client.wait_for_scans(2) == [("a.png", "alarm"), ("b.png", "clear")]
    wait_until(lambda: client.get("/healthz").status_code == 200)


def test_records_inside_the_watched_directory_are_not_screened(start_service, inbox):
    with pytest.raises(InputError, match="must not be in `records_directory`"):
        start_service(watch_directory=inbox, records_directory=inbox)
    client = start_service(watch_directory=inbox, records_directory=inbox / "records")
    (inbox / "records/copy.png").write_bytes(ALARM_SCAN)
    screen_marker_file(client, inbox)
    assert screen_marker_file(client, inbox) == []


def test_stalled_operation_is_a_problem_while_it_runs():
    health = Health(stall_timeout=0)
    with health.track_operation("listing"):
        assert wait_until(health.get_problems) == ["listing has not finished in 0 seconds"]
    assert health.get_problems() == []
