import csv
import hashlib
import io
import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.client import HTTPResponse

import numpy as np
import pytest
from PIL import ExifTags, Image
from prometheus_client.parser import text_string_to_metric_families

from crowd_yolo_mmdet import Detector
from tests.serving.helpers import (
    ALARM_IMAGE,
    ALARM_SCAN,
    BROKEN_SCAN,
    CLEAR_SCAN,
    MARKUP,
    STORED_DIRECTORY,
    TIMEOUT,
    encode_image,
    wait_until,
)


class GatedDetector(Detector):
    """Blocks each call until `gate` is set, and notes the threading that it was asked for."""

    def __init__(self, path):
        super().__init__(path)
        self.gate = threading.Event()
        self.single_core_calls = []

    def detect(self, image, *, single_core):
        self.single_core_calls.append(single_core)
        assert self.gate.wait(TIMEOUT)
        return super().detect(image, single_core=single_core)


def connect(client, request):
    connection = socket.create_connection(("127.0.0.1", client.port), TIMEOUT)
    connection.sendall(request)
    return connection


def start_upload(client, header, body=b""):
    return connect(client, b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\n%s\r\n\r\n%s" % (header, body))


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)["verdict"]


def test_detect_returns_the_stored_detections_for_a_body_and_for_a_form(client, model_path):
    expected = json.loads((STORED_DIRECTORY / "found.json").read_text())
    expected_boxes = np.array(expected["boxes"][:3])
    expected_boxes[:, 2:] -= expected_boxes[:, :2]
    start_time = datetime.now(UTC).replace(microsecond=0)
    responses = [
        client.post("/v1/detect", content=ALARM_SCAN),
        client.post("/v1/detect", content=ALARM_SCAN, headers={"Content-Type": "application/x-www-form-urlencoded"}),
        client.post("/v1/detect", files={"any_field": ("包裹.png", ALARM_SCAN)}, data={"note": "text"}),
        client.post("/v1/detect", content=iter([ALARM_SCAN[:100], ALARM_SCAN[100:]]), params={"file_name": "a b"}),
    ]
    records = [response.raise_for_status().json() for response in responses]
    assert [record["file_name"] for record in records] == ["upload", "upload", "包裹.png", "a b"]
    for record in records:
        detections = record["detections"]
        assert record["verdict"] == "alarm"
        assert [detection["category"] for detection in detections] == [*expected["names"][:2], MARKUP]
        np.testing.assert_allclose([d["score"] for d in detections], expected["scores"][:3], atol=0.01)
        np.testing.assert_allclose([d["bbox"] for d in detections], expected_boxes, atol=0.5)
        assert start_time <= datetime.fromisoformat(record["time"]) <= datetime.now(UTC)
        assert record["model"] == "line.onnx"
        assert record["model_sha256"] == hashlib.sha256(model_path.read_bytes()).hexdigest()
        assert record["thresholds"][MARKUP] == 0.5
    assert client.list_scans() == records[::-1]


def test_unreadable_uploads_are_recorded_as_unread_with_the_cause(client):
    blank = encode_image(Image.new("RGB", (128, 128)))
    two_files = [("file", ("a.png", CLEAR_SCAN)), ("file", ("b.png", ALARM_SCAN))]
    cases = [
        ({"content": b""}, 422, "empty"),
        ({"content": BROKEN_SCAN}, 422, "truncated"),
        ({"content": blank}, 422, ""),
        ({"content": str(STORED_DIRECTORY / "scan.png")}, 422, "not a JPEG"),
        ({"params": {"file_name": str(STORED_DIRECTORY / "scan.png")}}, 422, "empty"),
        ({"files": two_files}, 400, "exactly one file, not 2"),
        ({"files": {"file": (None, b"text")}}, 400, "exactly one file, not 0"),
        ({"content": CLEAR_SCAN, "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": CLEAR_SCAN, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, 400, "parsed"),
    ]
    for request, status, cause in cases:
        response = client.post("/v1/detect", **request)
        record = response.json()
        assert (response.status_code, record["verdict"], record["review"]) == (status, "unread", "pending")
        assert record["error"] and cause in record["error"]
    assert len(client.list_scans(verdict="unread")) == len(cases)


def test_detector_failure_is_unread_and_fails_the_health_check_until_it_recovers(start_service, model_path):
    detector = Detector(model_path)
    client = start_service(detector)
    assert client.get("/healthz").json() == {"status": "ok"}
    detector.detect = lambda *args, **kwargs: 1 / 0
    response = client.post_scan(CLEAR_SCAN)
    assert (response.status_code, response.json()["verdict"]) == (500, "unread")
    assert client.get("/healthz").status_code == 503
    del detector.detect
    assert client.post_scan(CLEAR_SCAN).json()["verdict"] == "clear"
    assert client.get("/healthz").status_code == 200


def test_oversized_uploads_are_refused_before_they_end(start_service):
    client = start_service(max_upload_mb=0.1)
    with start_upload(client, b"Content-Length: 100001") as connection:
        assert read_response(connection) == (413, "unread")
    with start_upload(client, b"Transfer-Encoding: chunked", b"2710\r\n%s\r\n" % bytes(10_000) * 11) as connection:
        assert read_response(connection) == (413, "unread")
    assert client.post_scan(bytes(5_000_000)).status_code == 413  # this client reads only after it has sent it all
    assert client.post_scan(CLEAR_SCAN.ljust(100_000, b"\0")).json()["verdict"] == "clear"
    assert client.put("/v1/scans/1/review", content=bytes(10_000)).status_code == 413


def test_upload_memory_is_bounded_and_released(start_service):
    client = start_service(max_upload_mb=0.1, request_timeout=TIMEOUT * 2)
    for round_number in (1, 2):  # the second round would be refused earlier if the first had leaked
        connections = [start_upload(client, b"Content-Length: 100000", bytes(99_999)) for _ in range(9)]
        refused, *_ = select.select(connections, [], [], TIMEOUT)[0]
        assert read_response(refused) == (503, "unread")
        for connection in connections:
            connection.close()
        wait_until(lambda count=9 * round_number: len(client.list_scans()) == count)
    assert sum("buffer is full" in scan["error"] for scan in client.list_scans()) == 2
    assert client.post_scan(CLEAR_SCAN).status_code == 200


def test_overload_is_refused_while_queued_scans_finish_on_one_core_each(start_service, model_path):
    detector = GatedDetector(model_path)
    queue_limit = detector.concurrency + 3
    client = start_service(detector, max_queue=queue_limit)
    with ThreadPoolExecutor(queue_limit) as pool:
        futures = [pool.submit(client.post_scan, ALARM_SCAN) for _ in range(queue_limit)]
        wait_until(lambda: client.service.screener.job_count == queue_limit)
        refused = client.post_scan(CLEAR_SCAN)
        detector.gate.set()
    assert (refused.status_code, refused.json()["verdict"], refused.headers["Retry-After"]) == (503, "unread", "1")
    assert [future.result().json()["verdict"] for future in futures] == ["alarm"] * queue_limit
    assert detector.single_core_calls[detector.concurrency] is True
    wait_until(lambda: client.service.screener.job_count == 0)
    assert client.post_scan(CLEAR_SCAN).json()["verdict"] == "clear"
    assert detector.single_core_calls[-1] is False


def test_stalled_uploads_do_not_block_other_clients(start_service):
    client = start_service(max_queue=1, request_timeout=TIMEOUT * 2)
    connections = [start_upload(client, b"Content-Length: 60000000", b"x") for _ in range(20)]
    assert client.post_scan(CLEAR_SCAN).json()["verdict"] == "clear"
    for connection in connections:
        connection.close()


def test_slow_requests_time_out(start_service):
    client = start_service(request_timeout=1)
    with (
        start_upload(client, b"Content-Length: 1000", b"x") as slow_body,
        connect(client, b"GET /healthz HTTP/1.1\r\nHo") as slow_headers,
        connect(client, b"") as silent,
    ):
        assert read_response(slow_body) == (408, "unread")
        assert [connection.recv(1) for connection in (slow_body, slow_headers, silent)] == [b""] * 3


def test_endless_headers_are_cut_off(start_service):
    client = start_service(request_timeout=TIMEOUT * 2)
    with connect(client, b"GET /healthz HTTP/1.1\r\nName: ") as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"x" * 100_000)


def test_scans_are_paged_and_filtered(client, monkeypatch):
    monkeypatch.setattr("crowd_yolo_mmdet.serving.store._BATCH_SIZE", 2)
    monkeypatch.setattr("crowd_yolo_mmdet.serving.exports._RECORDS_PER_CHUNK", 2)
    assert client.get("/v1/scans").json() == {"scans": [], "next_before": None}
    records = [client.post_scan(scan).json() for scan in [ALARM_SCAN, CLEAR_SCAN, BROKEN_SCAN] * 2]
    first = client.get("/v1/scans?limit=3").json()
    client.post_scan(CLEAR_SCAN)
    second = client.get("/v1/scans", params={"limit": 3, "before": first["next_before"]}).json()
    assert first["scans"] + second["scans"] == records[::-1]
    assert second["next_before"] is None
    assert [scan["id"] for scan in client.list_scans(verdict="alarm")] == [4, 1]
    assert [scan["id"] for scan in client.list_scans(review="pending")] == [6, 4, 3, 1]
    assert client.list_scans(since=records[-1]["time"])[1] == records[-1]
    assert client.list_scans(since="2999-01-01") == []
    for query in ("limit=0", "limit=x", f"before={2**70}", "verdict=Alarm", "offset=3", "since=soon"):
        response = client.get(f"/v1/scans?{query}")
        assert response.status_code == 422
        assert query.partition("=")[0] in response.json()["error"]


def test_csv_keeps_names_as_text(client):
    names = ["=HYPERLINK(1)", "@a", ' +b,"c"\r\nd', "包裹.png"]
    records = [client.post_scan(ALARM_SCAN, name).json() for name in names]
    client.post_scan(CLEAR_SCAN)
    content = client.get("/v1/scans.csv?verdict=alarm").content
    assert content.startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))[::-1]
    assert [row["file_name"] for row in rows] == [*(f"'{name}" for name in names[:3]), names[3]]
    assert json.loads(rows[0]["detections"]) == records[0]["detections"]
    assert json.loads(rows[0]["thresholds"]) == records[0]["thresholds"]
    assert (rows[0]["time"], rows[0]["verdict"], rows[0]["model"]) == (records[0]["time"], "alarm", "line.onnx")


def test_reviews_follow_the_verdict(client):
    alarm, clear, unread = (client.post_scan(scan).json()["id"] for scan in (ALARM_SCAN, CLEAR_SCAN, BROKEN_SCAN))
    assert client.get_status()["pending_counts"] == {"alarm": 1, "unread": 1}
    assert client.put_review(clear, "confirmed").status_code == 409
    assert client.put_review(unread, "dismissed").status_code == 409
    assert client.put_review(99, "dismissed").status_code == 404
    assert client.put_review(unread, "acknowledged").json()["review_time"]
    assert client.put_review(alarm, "confirmed").json()["review"] == "confirmed"
    assert client.get_status()["pending"] == []
    assert client.put_review(alarm, "pending").json()["review_time"] is None
    later_alarm = client.post_scan(ALARM_SCAN).json()["id"]
    assert client.post("/v1/scans/acknowledge", json={"verdict": "alarm", "last_id": unread}).json() == {"count": 1}
    assert [scan["id"] for scan in client.get_status()["pending"]] == [later_alarm]


def test_image_is_the_upright_decoded_scan_and_never_the_uploaded_bytes(client):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = encode_image(ALARM_IMAGE.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=exif)
    response = client.get(f"/v1/scans/{client.post_scan(rotated).json()['id']}/image")
    assert response.headers["Content-Type"] == "image/jpeg"
    difference = np.asarray(Image.open(io.BytesIO(response.content)), int) - np.asarray(ALARM_IMAGE)
    assert np.abs(difference).mean() < 3
    response = client.get(f"/v1/scans/{client.post_scan(MARKUP).json()['id']}/image")
    assert (response.status_code, response.headers["Content-Type"]) == (404, "application/json")


def test_alarm_rate_counts_readable_scans_of_the_current_thresholds(start_service, model_path):
    client = start_service()
    for scan in (ALARM_SCAN, CLEAR_SCAN, CLEAR_SCAN, BROKEN_SCAN):
        client.post_scan(scan)
    expected = {"alarm_count": 1, "scan_count": 3, "calibrated": 0.05, "is_estimate": False}
    assert client.get_status()["alarm_rate"] == expected
    client.stop()
    client = start_service(Detector(model_path, score_thr={MARKUP: 0.9}))
    client.post_scan(CLEAR_SCAN)
    assert client.get_status()["alarm_rate"] == expected | {"alarm_count": 0, "scan_count": 1, "calibrated": None}
    assert [scan["thresholds"][MARKUP] for scan in client.list_scans()] == [0.9, 0.5, 0.5, 0.5, 0.5]


def test_metrics_count_verdicts(client):
    for scan in (ALARM_SCAN, CLEAR_SCAN, CLEAR_SCAN, BROKEN_SCAN):
        client.post_scan(scan)
    families = text_string_to_metric_families(client.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert [values["crowd_yolo_scans_total", "http", verdict] for verdict in ("alarm", "clear", "unread")] == [1, 2, 1]
    assert values["crowd_yolo_detections_total", MARKUP] == 1
    assert values["crowd_yolo_screening_seconds_count",] == 4
    assert values["crowd_yolo_pending_reviews",] == 2
