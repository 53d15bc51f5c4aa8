import os
import zipfile

import onnx
import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.files import OutputKind, atomic_write, check_output_directory, check_output_file
from crowd_yolo_mmdet.io.results import ResultWriter
from crowd_yolo_mmdet.io.verdicts import write_verdicts
from tests.io.image_samples import draw_scan, encode_opencv, write_file


@pytest.mark.parametrize("kind", OutputKind)
def test_an_output_replaces_only_a_file_of_its_kind(kind, factory, tmp_path):
    with ResultWriter(tmp_path / "RESULTS") as writer:
        writer.add("{a}.png", 0, factory.make_detections((1, 2, 4, 8, 1, 0.5)))
    write_verdicts(tmp_path / "VERDICTS", [])
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), tmp_path / "ONNX")
    with zipfile.ZipFile(tmp_path / "CHECKPOINT", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    write_file(tmp_path, b"<!DOCTYPE html>", "HTML")
    write_file(tmp_path, encode_opencv(".png", draw_scan()), "scan")
    write_file(tmp_path, b'{"images": [], "annotations": [{"bbox": [], "score": 1}]}', "coco")
    write_file(tmp_path, b'[{"id": 1, "annotations": [{"bbox": [], "score": 1}]}]', "label_studio")
    write_file(tmp_path, b"file_name,weight\n", "manifest")
    for path in tmp_path.iterdir():
        if path.name == kind.name:
            check_output_file(path, kind)
        else:
            with pytest.raises(InputError, match=f"{path.name} exists and is not {kind.description}"):
                check_output_file(path, kind)


def test_links_pipes_directories_and_inputs_are_never_replaced(tmp_path):
    results = write_file(tmp_path, b"[]", "results.json")
    check_output_file(results, OutputKind.RESULTS, [None, tmp_path / "other.json"])
    check_output_file(write_file(tmp_path, b"", "empty"), OutputKind.RESULTS)
    (tmp_path / "link").symlink_to(results)
    (tmp_path / "dangling").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe")
    causes = {
        "link": "is a link",
        "dangling": "is a link",
        "pipe": "is a pipe",
        ".": "is a directory",
        "new.png": "name of an image",
        "results.json": "also an input",
        "new.json": "another output",
        "results.json/a/b.json": "results.json is not a directory",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            check_output_file(tmp_path / name, OutputKind.RESULTS, [tmp_path / "link", tmp_path / "new.json"])
    check_output_directory(tmp_path / "a/b")
    assert not (tmp_path / "a").exists()


def test_a_failed_write_leaves_the_previous_file(tmp_path):
    path = write_file(tmp_path, b"previous")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary:
        temporary.write_text("partial")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("previous", [path])
