import sqlite3
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.serving import schema
from crowd_yolo_mmdet.serving.health import Health
from crowd_yolo_mmdet.serving.records import ModelInfo, ScanFilter, Screening, WatchedFile
from crowd_yolo_mmdet.serving.settings import ServiceSettings
from crowd_yolo_mmdet.serving.store import DATABASE_NAME, ScanStore

MODEL = ModelInfo("model.onnx", "0" * 64, {"knife": 0.5}, 16)
ALARM = Screening([{"category": "knife", "score": 0.75, "bbox": [1.0, 2.0, 3.0, 4.0]}])
CLEAR = Screening([])


@pytest.fixture
def clock():
    return SimpleNamespace(now=datetime(2027, 1, 1, tzinfo=UTC))


@pytest.fixture
def health():
    return Health()


@pytest.fixture
def open_store(tmp_path, clock, health):
    def open_store(**options):
        settings = ServiceSettings(records_directory=tmp_path, **options)
        return stack.enter_context(closing(ScanStore(settings, MODEL, health, lambda: clock.now)))

    with ExitStack() as stack:
        yield open_store


def add_scans(store, *reviews):
    """Add a scan with a 100-byte image for each review state; None is a clear scan."""
    for review in reviews:
        record = store.add_scan("http", "scan", ALARM if review else CLEAR, bytes(100))
        if review:
            store.set_review(record["id"], review)


def get_ids_with_images(store):
    ids = sorted(record["id"] for record in store.iter_scans(ScanFilter()) if record["has_image"])
    assert sorted(int(path.name) for path in store.get_image_path(1).parent.iterdir()) == ids
    assert store.image_bytes == 100 * len(ids)
    return ids


def run_sql(directory, script):
    with closing(sqlite3.connect(directory / DATABASE_NAME)) as connection:
        connection.executescript(script)


def test_size_limit_deletes_the_least_useful_images_first_and_no_record(open_store):
    store = open_store()
    add_scans(store, "pending", "pending", "confirmed", "dismissed", "acknowledged", None, None)
    expected_ids = {7: [1, 2, 3, 4, 5, 6, 7], 6: [1, 2, 3, 4, 5, 7], 4: [1, 2, 3, 4], 3: [1, 2, 4], 1: [2]}
    for image_count, expected in expected_ids.items():
        store.close()
        store = open_store(keep_gb=(100 * image_count + 1) / 1e9)
        store.run_maintenance()
        assert get_ids_with_images(store) == expected
    assert len(list(store.iter_scans(ScanFilter()))) == 7
    assert [record["id"] for record in store.get_oldest_pending(10)] == [1, 2]


def test_age_limit_counts_from_the_review_and_spares_pending_scans(open_store, clock):
    store = open_store(keep_days=30, keep_clear_count=2)
    add_scans(store, "pending", "pending", "confirmed", None, None, None)
    clock.now += timedelta(days=29)
    store.run_maintenance()
    assert get_ids_with_images(store) == [1, 2, 3, 5, 6]
    store.set_review(2, "dismissed")
    clock.now += timedelta(days=2)
    store.run_maintenance()
    assert get_ids_with_images(store) == [1, 2]
    clock.now += timedelta(days=1000)
    store.run_maintenance()
    assert get_ids_with_images(store) == [1]


def test_low_disk_space_is_left_to_the_records(open_store, health, monkeypatch):
    store = open_store()
    add_scans(store, "pending", None)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**6))
        store.run_maintenance()
    add_scans(store, "pending")
    assert get_ids_with_images(store) == [1]
    assert store.count_pending()["alarm"] == 2
    assert "disk space" in health.get_problems()[0]
    store.run_maintenance()
    assert health.get_problems() == []


def test_interrupted_transaction_leaves_no_record_and_no_image(open_store, monkeypatch):
    store = open_store()
    monkeypatch.setattr(store, "_write_watched_file", lambda watched_file: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store.add_scan("watch", "a", ALARM, bytes(100), WatchedFile(b"/a", "", 0, b""))
    store.close()
    store = open_store()
    assert list(store.iter_scans(ScanFilter())) == get_ids_with_images(store) == []


def test_second_store_is_refused_until_the_first_closes(open_store):
    store = open_store()
    with pytest.raises(InputError, match="another service is using"):
        open_store()
    store.close()
    add_scans(open_store(), None)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE scans (x)", "another program's database"),
        (f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = 99", "schema version 99"),
        (None, "not a database"),
    ],
)
def test_foreign_newer_or_damaged_database_is_refused_unchanged(open_store, tmp_path, script, message):
    path = tmp_path / DATABASE_NAME
    if script:
        run_sql(tmp_path, script)
    else:
        path.write_bytes(b"x" * 5000)
    content = path.read_bytes()
    with pytest.raises(InputError, match=message):
        open_store()
    assert path.read_bytes() == content


def test_version_1_database_opens_and_migrates_atomically(open_store, tmp_path, monkeypatch):
    run_sql(tmp_path, Path(__file__).with_name("records_version1.sql").read_text())
    migrations = schema.MIGRATIONS
    addition = "ALTER TABLE scans ADD COLUMN lane TEXT"
    monkeypatch.setattr(schema, "MIGRATIONS", (*migrations, f"{addition}; SELECT no_such_column"))
    with pytest.raises(InputError, match="no_such_column"):
        open_store()
    monkeypatch.setattr(schema, "MIGRATIONS", (*migrations, addition))
    open_store().close()
    store = open_store()  # a repeated migration would fail on the duplicate column
    assert store.get_scan(1) == {
        "id": 1,
        "time": "2027-01-01T00:00:00.000Z",
        "source": "watch",
        "file_name": "a.png",
        "verdict": "alarm",
        "detections": ALARM.detections,
        "error": None,
        "model": "old.onnx",
        "model_sha256": "abcd",
        "thresholds": {"knife": 0.25},
        "review": "confirmed",
        "review_time": "2027-01-01T00:00:00.000Z",
        "has_image": True,
    }
    assert store.get_watched_file(b"/inbox/a.png") == WatchedFile(b"/inbox/a.png", "1 2 3 4", 1, b"\xab", 1)
    assert store.add_scan("http", "b", CLEAR)["id"] == 2
