import json
import tracemalloc

import numpy as np
import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.results import ResultWriter, read_results

ENTRY = {"file_name": "a.png", "category": "knife", "bbox": [1, 2, 3, 4], "score": 0.5}


@pytest.fixture
def read_entries(factory, tmp_path):
    def read_entries(content, *paths):
        (tmp_path / "other.json").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return read_results(tmp_path / "other.json", [factory.make_image(path=path) for path in paths], factory.classes)

    return read_entries


def test_entries_are_coco_results_with_names(factory, tmp_path):
    with ResultWriter(tmp_path / "out.json", category_ids=[5, 7, 9]) as writer:
        writer.add("empty.png", 0, factory.make_detections())
        writer.add("包裹\udcb0.png", np.int64(4), factory.make_detections((1, 2, 4, 8, 1, 0.5)))
    assert json.loads((tmp_path / "out.json").read_text()) == [
        {
            "image_id": 4,
            "category_id": 7,
            "bbox": [1, 2, 3, 6],
            "score": 0.5,
            "file_name": "包裹\udcb0.png",
            "category": "剪刀",
        }
    ]


@pytest.mark.parametrize("size", [0, 30])
def test_results_round_trip_exactly(factory, tmp_path, size):
    scans, detections = factory.make_split(0, size)
    with ResultWriter(tmp_path / "out.json") as writer:
        for scan, scan_detections in zip(scans, detections, strict=True):
            scan_detections.boxes /= 7
            writer.add(str(scan.path), 0, scan_detections)
    restored = read_results(tmp_path / "out.json", scans, factory.classes)
    assert len(restored) == size
    for before, after in zip(detections, restored, strict=True):
        np.testing.assert_equal(vars(after), vars(before))


def test_writing_uses_constant_memory(factory, tmp_path):
    detections = factory.make_detections(*[(1, 2, 4, 8, 1, 0.5)] * 10)
    tracemalloc.start()
    with ResultWriter(tmp_path / "out.json") as writer:
        for index in range(1000):
            writer.add(f"{index}.png", index, detections)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "out.json").stat().st_size / 3


def test_a_failed_run_leaves_the_previous_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("[]")
    with pytest.raises(KeyboardInterrupt), ResultWriter(path):
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("[]", [path])


def test_oriented_boxes_are_written_and_follow_filtering(factory, tmp_path):
    detections = factory.make_detections((1, 2, 4, 8, 1, 0.5), (0, 0, 9, 9, 0, 0.25))
    detections.oriented_boxes = np.float32([[2.5, 5, 6, 1, 70], [4.5, 4.5, 12, 2, -45]])
    expected = {"category": "knife", "score": 0.25, "bbox": [0, 0, 9, 9], "oriented_box": [4.5, 4.5, 12, 2, -45]}
    assert detections[1:].to_dict() == {"verdict": "alarm", "detections": [expected]}
    assert detections[:0].to_dict() == {"verdict": "clear", "detections": []}
    with ResultWriter(tmp_path / "out.json") as writer:
        writer.add("a.png", 0, detections)
    assert json.loads((tmp_path / "out.json").read_text())[1].items() > expected.items()


@pytest.mark.parametrize(
    ("name", "index"),
    [("day/a.png", 0), ("D:\\scans\\night\\a.png", 1), ("/elsewhere/b.png", 2), ("b.png", 2)],
)
def test_directories_distinguish_equal_names(read_entries, name, index):
    detections = read_entries(
        "\ufeff" + json.dumps([ENTRY | {"file_name": name}]), "x/day/a.png", "x/night/a.png", "x/b.png"
    )
    assert [len(one) for one in detections] == [int(other == index) for other in range(3)]
    assert detections[index].boxes.tolist() == [[1, 2, 4, 6]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{", "cannot be read as JSON"),
        ({"annotations": []}, "expected a list"),
        ([ENTRY, 3], "detection 2 is not an object"),
        ([{"image_id": 1, "category_id": 1}], 'no "file_name"'),
        ([ENTRY | {"category": "gun"}], "unknown class 'gun'; the classes are knife, 剪刀"),
        ([ENTRY | {"bbox": [1, 2, 3]}], '"bbox"'),
        ([ENTRY | {"bbox": [1, 2, -3, 4]}], '"bbox"'),
        ([ENTRY | {"bbox": [1, "2", 3, 4]}], '"bbox"'),
        ([ENTRY | {"score": float("nan")}], '"score"'),
        ([ENTRY | {"file_name": "z.png"}], "z.png is not in this split"),
        ([ENTRY | {"file_name": "b.png"}], "could be .*day.*night"),
        ([ENTRY | {"file_name": f"{split}/a.png"} for split in ("train", "val")], "both train/a.png and val/a.png"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read_entries, content, message):
    with pytest.raises(InputError, match=f"other.json: .*{message}"):
        read_entries(content, "a.png", "day/b.png", "night/b.png")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent"):
        read_results(tmp_path / "absent.json", [], [])
