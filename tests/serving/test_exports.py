import io
import zipfile

import numpy as np
import pytest
from pycocotools.coco import COCO

from crowd_yolo_mmdet.annotations import OUTPUT_FORMATS, load_clean_images, read_labels
from crowd_yolo_mmdet.serving.records import Screening
from tests.serving.helpers import ALARM_IMAGE, ALARM_SCAN, CLEAR_SCAN, encode_image, wait_until


def add_reviewed_scan(client, review, file_name="scan.png", content=ALARM_SCAN):
    return client.put_review(client.post_scan(content, file_name).json()["id"], review).json()


def extract_archive(response, directory):
    with zipfile.ZipFile(io.BytesIO(response.raise_for_status().content)) as archive:
        archive.extractall(directory)
        return archive.namelist()


def test_dismissed_alarms_export_as_their_original_files_under_safe_names(client, tmp_path):
    assert client.get("/v1/exports/dismissed.zip").status_code == 404
    jpeg = encode_image(ALARM_IMAGE, "JPEG", quality=95)
    add_reviewed_scan(client, "dismissed", "../../up.png")
    add_reviewed_scan(client, "dismissed", "C:\\scans\\包裹 <1>.dat", jpeg)
    expired = add_reviewed_scan(client, "dismissed")
    client.service.store.get_image_path(expired["id"]).unlink()
    for review in ("confirmed", "acknowledged", "pending"):
        add_reviewed_scan(client, review)
    client.post_scan(CLEAR_SCAN)
    response = client.get("/v1/exports/dismissed.zip")
    names = extract_archive(response, tmp_path / "clean")
    assert names == ["00000001_up.png", "00000002_包裹__1_.jpg"]
    assert [(tmp_path / "clean" / name).read_bytes() for name in names] == [ALARM_SCAN, jpeg]
    assert response.headers["X-Missing-Images"] == "1"
    assert len(load_clean_images(tmp_path / "clean")) == 2
    assert client.get("/v1/exports/dismissed.zip?since=2999-01-01").status_code == 404
    wait_until(lambda: not any(client.service.store.temporary_directory.iterdir()))


@pytest.mark.parametrize("label_format", OUTPUT_FORMATS)
def test_confirmed_alarms_export_as_a_labelled_set(client, tmp_path, label_format):
    records = [add_reviewed_scan(client, "confirmed") for _ in range(2)]
    add_reviewed_scan(client, "dismissed")
    extract_archive(client.get("/v1/exports/confirmed.zip", params={"format": label_format}), tmp_path / "set")
    label_set = read_labels(tmp_path / "set")
    assert not label_set.diagnostics
    for image, record in zip(label_set.scans, records, strict=True):
        expected_boxes = np.array([detection["bbox"] for detection in record["detections"]])
        expected_boxes[:, 2:] += expected_boxes[:, :2]
        np.testing.assert_allclose(image.boxes, expected_boxes, atol=1)
        assert [label_set.classes[label] for label in image.labels] == [d["category"] for d in record["detections"]]
        assert image.path.read_bytes() == ALARM_SCAN


def test_oriented_box_is_recorded_and_exports_as_its_rectangle(client, tmp_path):
    detection = {"category": "knife", "score": 0.9, "bbox": [45, 30, 10, 40], "oriented_box": [50, 50, 40, 10, 90]}
    client.put_review(client.service.record_upload("a", Screening([detection]), ALARM_SCAN)["id"], "confirmed")
    assert client.get("/v1/scans/1").json()["detections"] == [detection]
    assert client.get("/v1/exports/confirmed.zip?format=pdf").status_code == 422
    extract_archive(client.get("/v1/exports/confirmed.zip"), tmp_path / "set")
    coco = COCO(next((tmp_path / "set").rglob("*.json")))
    (annotation,) = coco.anns.values()
    assert annotation["bbox"] == detection["bbox"]
    assert not annotation.get("segmentation")
    assert coco.cats[annotation["category_id"]]["name"] == "knife"
