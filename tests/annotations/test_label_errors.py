import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.annotations.label_errors import find_label_errors
from crowd_yolo_mmdet.apis.audit import detect_views
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.records import Detections

STORED = Path(__file__).parents[1] / "stored/version2"
KNIFE = (10, 10, 110, 50, 0)


@pytest.mark.parametrize(
    ("labelled", "detected", "expected"),
    [
        ([KNIFE], [(*KNIFE, 0.9)], []),
        ([KNIFE], [], []),
        ([], [(*KNIFE, 0.9), (12, 10, 112, 50, 1, 0.6)], [("missing", None)]),
        ([KNIFE], [(*KNIFE, 0.9), (120, 80, 160, 120, 2, 0.8)], [("missing", None)]),
        ([KNIFE], [(10, 10, 110, 50, 1, 0.9), (*KNIFE, 0.1)], [("wrong_class", 0)]),
        ([(0, 0, 150, 80, 0)], [(*KNIFE, 0.9)], [("loose_box", 0)]),
        ([KNIFE, (10, 10, 110, 50, 1)], [(*KNIFE, 0.9), (10, 10, 110, 50, 1, 0.8)], []),
        ([KNIFE], [(*KNIFE, 0.9), (10, 10, 110, 50, 1, 0.6)], []),
    ],
    ids=["agrees", "nothing", "one object", "missing", "class", "loose", "pile", "second guess"],
)
def test_kinds_of_error(factory, labelled, detected, expected):
    errors = find_label_errors(factory.make_image(*labelled), [factory.make_detections(*detected)], None)
    assert [(error.kind, error.gt_index) for error in errors] == expected


def test_an_ignored_region_has_no_errors(factory):
    assert not find_label_errors(
        factory.make_image((0, 0, 200, 150, 1), ignored=[0]), [factory.make_detections((*KNIFE, 0.9))], None
    )


def test_part_of_a_labelled_object_ranks_below_a_separate_object(factory):
    detections = factory.make_detections((*KNIFE, 0.9), (10, 10, 50, 50, 0, 0.7), (120, 80, 160, 120, 0, 0.5))
    assert find_label_errors(factory.make_image(KNIFE), [detections], None)[0].box.tolist() == [120, 80, 160, 120]


def test_an_object_in_every_view_ranks_above_a_higher_score_in_one(factory):
    consistent = (120, 80, 160, 120, 0, 0.5)
    views = [
        factory.make_detections((*KNIFE, 0.9), consistent),
        factory.make_detections(consistent),
        factory.make_detections(consistent),
    ]
    errors = find_label_errors(factory.make_image(), views, None)
    assert [error.evidence for error in errors] == pytest.approx([0.5, 0.3])


def test_rotated_views_are_mapped_back_to_the_scan(tmp_path):
    image = np.full((100, 160, 3), 255, np.uint8)
    image[10:40, 30:90] = 99
    cv2.imwrite(str(tmp_path / "scan.png"), image)

    def stream(images, score_thr):
        for view in images:
            rows, columns = np.nonzero(view[..., 0] < 255)
            box = np.float32([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
            yield view, Detections(box, np.ones(1), np.zeros(1, int), ("knife",))

    detector = SimpleNamespace(stream=stream, bit_depth=16, card=SimpleNamespace(appearance=None))
    assert [view.boxes.tolist() for view in detect_views(detector, tmp_path / "scan.png")] == [[[30, 10, 90, 40]]] * 4


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Copies of a scan with the model's detections as labels, one without the best and one with its class changed."""
    directory = tmp_path_factory.mktemp("planted")
    detector = Detector(STORED / "model.onnx")
    best, *others = detector(STORED / "scan.png", score_thr=0.2).to_dict()["detections"]
    classes = ["<script>", *reversed(detector.classes)]
    other_class = next(name for name in detector.classes if name != best["category"])
    objects = {
        "correct.png": [best, *others, {"category": "<script>", "bbox": [0, 0, 9, 9]}],
        "<i>missing #1.png": others,
        "wrong_class.png": [best | {"category": other_class}, *others],
    }
    height, width = cv2.imread(str(STORED / "scan.png")).shape[:2]
    content = {"images": [], "annotations": [], "categories": [{"id": i, "name": n} for i, n in enumerate(classes)]}
    for index, (name, entries) in enumerate(objects.items()):
        shutil.copy(STORED / "scan.png", directory / name)
        content["images"].append({"id": index, "file_name": name, "width": width, "height": height})
        for entry in entries:
            ids = {
                "id": len(content["annotations"]),
                "image_id": index,
                "category_id": classes.index(entry["category"]),
            }
            content["annotations"].append({**ids, "bbox": entry["bbox"]})
    (directory / "labels.json").write_text(json.dumps(content))
    return directory


def test_the_audit_ranks_planted_errors_first(planted, tmp_path, capsys):
    command = ["labels", "audit", str(planted), "--model", str(STORED / "model.onnx")]
    assert main([*command, "--json", "--report", str(tmp_path)]) == 0
    output = capsys.readouterr()
    suspects = json.loads(output.out)["suspects"]
    expected = {"<i>missing #1.png": "missing", "wrong_class.png": "wrong_class"}
    assert {suspect["file_name"]: suspect["kind"] for suspect in suspects[:2]} == expected
    assert "not audited: <script>" in output.err
    page = (tmp_path / "audit.html").read_text()
    assert "<i>" not in page and "&lt;i&gt;missing #1.png" in page and 'src="audit/%3Ci%3Emissing%20%231.jpg"' in page
    assert (tmp_path / "audit/<i>missing #1.jpg").is_file()
    assert main([*command, "--limit", "1"]) == 0
    assert "The 1 most suspect of 3 scans" in capsys.readouterr().out


def test_show_draws_the_labels_of_each_scan(planted, tmp_path):
    assert main(["labels", "show", str(planted), "--out", str(tmp_path / "all")]) == 0
    scan = cv2.imread(str(STORED / "scan.png"))
    ink = {path.stem: (cv2.absdiff(cv2.imread(str(path)), scan) > 60).sum() for path in (tmp_path / "all").iterdir()}
    assert len(ink) == 3 and ink["correct"] > ink["<i>missing #1"] + 500
    assert main(["labels", "show", str(planted), "--out", str(tmp_path / "some"), "--limit", "2"]) == 0
    assert len(list((tmp_path / "some").iterdir())) == 2
