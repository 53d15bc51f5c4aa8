"""`crowd-yolo test` and `crowd-yolo calibrate`, and the calibration at the end of training."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet import Detector, calibrate_detector, evaluate_detector
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.export.metadata import write_onnx_card


def run_command(*arguments):
    return main(list(map(str, arguments)))


def read_row(output, title):
    """The cells after `title` in a printed table."""
    return next(line.split(title)[1].split() for line in output.splitlines() if line.strip().startswith(title))


def write_config(trained, path, text):
    path.write_text(f"_base_ = {str(trained.config)!r}\n{text}\n")
    return path


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    assert run_command("export", trained.model, "--out", path) == 0
    return path


@pytest.fixture(scope="module")
def clean(trained, tmp_path_factory):
    """40 distinct scans: the validation scans with their objects faded, so that they score over a wide range."""
    directory = tmp_path_factory.mktemp("clean")
    scans = [scan for scan in load_split(trained.data, "val").scans if len(scan.boxes)]
    for index in range(40):
        scan = scans[index % len(scans)]
        image = cv2.imread(str(scan.path))
        faded = image.copy()
        for x1, y1, x2, y2 in scan.boxes.astype(int):
            faded[y1:y2, x1:x2] = 255 * (image[y1:y2, x1:x2] / 255) ** ((index + 1) / 80)
        cv2.imwrite(str(directory / f"{index}.jpg"), faded)
    return directory


@pytest.fixture(scope="module")
def baseline(trained, exported):
    return evaluate_detector(exported, data=trained.data)


def assert_same_detections(first, second):
    for one, other in zip(first.evaluation.detections, second.evaluation.detections, strict=True):
        np.testing.assert_allclose(one.scores[one.scores > 0.2], other.scores[other.scores > 0.2], atol=0.02)
    assert first.metrics["AP50"] == pytest.approx(second.metrics["AP50"], abs=2)
    assert first.metrics["AP50"] > 30


def test_a_calibrated_export_alarms_at_the_rate_without_torch(trained, exported, clean, tmp_path):
    arguments = ["calibrate", exported, "--data", trained.data, "--clean", clean, "--false-alarm-rate", 0.25]
    script = (
        "import sys; from crowd_yolo_mmdet.cli import main\n"
        "assert main(sys.argv[1:]) == 0 and main(['test', sys.argv[-1], *sys.argv[3:7]]) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, *map(str, arguments), "--out", tmp_path / "new.onnx"]
    completed = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "120"})
    assert completed.returncode == 0, completed.stderr

    detector = Detector(tmp_path / "new.onnx")
    calibration = detector.card.calibration
    alarm_count = sum(len(detections) > 0 for detections in detector(sorted(clean.iterdir())))
    assert (calibration["method"], calibration["false_alarm_rate"]) == ("measured", 0.25)
    assert 5 <= alarm_count == calibration["clean_alarms"] <= 10
    assert read_row(completed.stdout, "Threshold")[:2] == ["False", "alarms"]
    row = read_row(completed.stdout, f"{detector.card.threshold:.3f} (new)")
    assert row[0] == f"{100 * calibration['observed_rate']:.1f}"
    assert row[5] == read_row(completed.stdout, "Objects missed as deployed")[0]
    card = calibrate_detector(tmp_path / "new.onnx", data=trained.data, score_thr={"knife": 0.1}).card
    assert (card.threshold, card.class_thresholds) == (detector.card.threshold, {"knife": 0.1})


def test_class_thresholds_are_stored_and_decide_the_reported_misses(trained, baseline, tmp_path):
    name = max(baseline.card.classes, key=lambda name: -baseline.metrics.get(f"deployed_miss/{name}", 100))
    assert run_command("calibrate", trained.model, "--score-thr", f"{name}=1", "--out", tmp_path / "new.pth") == 0

    result = evaluate_detector(tmp_path / "new.pth", data=trained.data)

    assert (result.card.threshold, result.card.class_thresholds) == (baseline.card.threshold, {name: 1})
    assert baseline.metrics[f"deployed_miss/{name}"] < result.metrics[f"deployed_miss/{name}"] == 100
    assert result.metrics["miss"] == pytest.approx(baseline.metrics["miss"])
    assert calibrate_detector(tmp_path / "new.pth", reset_class_thresholds=True).card.class_thresholds == {}


def test_calibration_gives_an_older_model_the_appearance_of_its_scans(trained, exported, baseline, tmp_path):
    write_onnx_card(exported, tmp_path / "old.onnx", replace(baseline.card, calibration=None, appearance=None))
    card = calibrate_detector(tmp_path / "old.onnx", tmp_path / "new.onnx", data=trained.data).card
    assert (card.calibration["method"], card.calibration["false_alarm_rate"]) == ("estimated", 0.05)
    with pytest.raises(InputError):
        Detector(tmp_path / "new.onnx")(255 - cv2.imread(str(trained.images[0])))


def test_the_alarms_of_test_are_the_verdicts_of_detect(trained, exported, clean, tmp_path):
    result = evaluate_detector(exported, data=trained.data, clean=clean)
    assert run_command("detect", exported, clean, "--verdicts", tmp_path / "verdicts.csv") == 0
    with (tmp_path / "verdicts.csv").open(encoding="utf-8-sig") as file:
        expected = {Path(row["file_name"]).name: row["verdict"] == "alarm" for row in csv.DictReader(file)}
    evaluation = result.evaluation.select_scans(~result.evaluation.in_split)
    assert dict(zip((scan.path.name for scan in evaluation.scans), evaluation.get_alarms(), strict=True)) == expected


def test_both_backends_agree_and_clean_scans_change_only_the_false_alarm_rate(trained, baseline, clean, caplog):
    options = {"config": trained.config, "data": trained.data}
    caplog.set_level("INFO", "crowd_yolo_mmdet")
    assert_same_detections(evaluate_detector(trained.model, **options), baseline)
    assert "MMEngine's loop" not in caplog.text

    result = evaluate_detector(trained.model, **options, clean=clean, backend="mmengine")

    assert result.evaluation.in_split.tolist() == [True] * 8 + [False] * 40
    assert_same_detections(replace(result, evaluation=result.evaluation.select_scans(np.arange(48) < 8)), baseline)


@pytest.mark.parametrize("backend", ["detector", "mmengine"])
def test_config_options_apply_in_either_backend(trained, backend):
    options = {"model.test_cfg.max_per_img": 2, "test_dataloader.dataset.indices": 3}
    result = evaluate_detector(
        trained.model, config=trained.config, data=trained.data, cfg_options=options, backend=backend
    )
    assert (len(result.evaluation.scans), max(map(len, result.evaluation.detections))) == (3, 2)


def test_a_pipeline_step_that_detector_lacks_is_applied(trained, baseline, tmp_path):
    from crowd_yolo_mmdet.apis.configs import load_config

    cfg = load_config(trained.config)
    cfg.test_dataloader.dataset.pipeline.insert(1, {"type": "Invert", "prob": 1.0})
    cfg.dump(tmp_path / "inverted.py")
    result = evaluate_detector(trained.model, config=tmp_path / "inverted.py", data=trained.data)
    assert result.metrics["AP50"] < baseline.metrics["AP50"] / 2


def test_a_custom_hook_runs(trained, tmp_path):
    from mmdet.registry import HOOKS
    from mmengine.hooks import Hook

    paths = []

    @HOOKS.register_module(force=True)
    class RecordingTestHook(Hook):
        def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            paths.extend(sample.img_path for sample in outputs)

    config = write_config(trained, tmp_path / "hook.py", "custom_hooks = [dict(type='RecordingTestHook')]")
    assert run_command("test", config, "--data", trained.data, trained.model) == 0
    assert len(paths) == 8
    with pytest.raises(InputError, match="hook RecordingTestHook"):
        evaluate_detector(trained.model, config=config, data=trained.data, backend="detector")


def test_an_export_reads_the_data_set_of_a_config(trained, exported, baseline, tmp_path):
    text = f"test_dataloader = dict(dataset=dict(data_root={str(trained.data)!r}))"
    config = write_config(trained, tmp_path / "data.py", text)
    assert evaluate_detector(exported, config=config).metrics == baseline.metrics
    with pytest.raises(InputError, match="needs a config and a checkpoint"):
        evaluate_detector(exported, config=config, backend="mmengine")


def test_a_config_runs_with_its_own_data_set_and_evaluator(trained, baseline, tmp_path):
    from crowd_yolo_mmdet.apis.configs import load_config

    labels = str(next((trained.data / "val").glob("*.json")))
    cfg = load_config(trained.config)
    cfg.test_dataloader.dataset = {
        "type": "CocoDataset",
        "ann_file": labels,
        "data_prefix": {"img": str(trained.data / "val")},
        "metainfo": {"classes": baseline.card.classes},
        "test_mode": True,
        "pipeline": cfg.test_dataloader.dataset.pipeline,
    }
    cfg.test_evaluator = {"type": "CocoMetric", "ann_file": labels}
    cfg.dump(tmp_path / "coco.py")
    result = evaluate_detector(trained.model, config=tmp_path / "coco.py")
    assert 100 * result.other_metrics["coco/bbox_mAP"] == pytest.approx(result.metrics["AP"], abs=0.06)
    assert_same_detections(result, baseline)


def test_a_checkpoint_of_another_model_is_refused(trained):
    with pytest.raises(InputError, match=re.escape(f"{trained.model}: was not trained with this model config")):
        evaluate_detector(trained.model, config="crowd_yolov3_fast", data=trained.data)


def test_a_lone_test_split_is_the_default_and_its_classes_must_be_the_models(trained, exported, baseline, tmp_path):
    labels = next(shutil.copytree(trained.data / "val", tmp_path / "test").glob("*.json"))
    assert evaluate_detector(exported, data=tmp_path).metrics == baseline.metrics
    assert len(calibrate_detector(exported, data=tmp_path).evaluation.labels) == len(baseline.evaluation.labels)
    labels.write_text(labels.read_text().replace('"knife"', '"sword"'))
    with pytest.raises(InputError, match="sword"):
        evaluate_detector(exported, data=tmp_path)


def test_save_changes_the_threshold_only_when_asked(trained, tmp_path):
    stored = Checkpoint.read(trained.model)
    card = replace(stored.card, threshold=0.777, class_thresholds={"knife": 0.125}, false_per_image=2.0)
    replace(stored, card=card).write(tmp_path / "model.pth")
    arguments = ["test", trained.config, tmp_path / "model.pth", "--data", trained.data, "--backend", "mmengine"]

    assert run_command(*arguments, "--save", tmp_path / "new.pth") == 0
    assert Checkpoint.read(tmp_path / "new.pth").card == card
    assert run_command(*arguments, "--save", tmp_path / "new.pth", "--false-per-image", 0.5) == 0
    saved = Checkpoint.read(tmp_path / "new.pth").card
    assert saved.threshold != 0.777 and (saved.false_per_image, saved.class_thresholds) == (0.5, {"knife": 0.125})


def test_no_output_replaces_another_file(trained, exported, tmp_path, capsys):
    data = shutil.copytree(trained.data, tmp_path / "data")
    model = shutil.copy(exported, tmp_path / "model.onnx")
    (tmp_path / "index.html").write_text("<!DOCTYPE html><title>My site</title>")
    (tmp_path / "results.json").write_text("[]")
    (tmp_path / "link.json").symlink_to(tmp_path / "results.json")
    stored = Checkpoint.read(trained.model)
    replace(stored, weights={name: tensor + 1 for name, tensor in stored.weights.items()}).write(tmp_path / "other.pth")
    labels = next((data / "val").glob("*.json"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for *arguments, path in [
        ("test", model, "--out", labels),
        ("test", model, "--out", model),
        ("test", model, "--out", next((data / "val").glob("*.jpg"))),
        ("test", model, "--out", tmp_path / "link.json"),
        (
            "test",
            model,
            "--report",
            tmp_path / "r",
            "--compare",
            tmp_path / "results.json",
            "--out",
            tmp_path / "results.json",
        ),
        ("test", model, "--report", tmp_path),
        ("test", model, "--show-dir", labels),
        ("test", model, "--save", model),
        ("test", trained.model, "--save", tmp_path / "other.pth"),
        ("calibrate", model, "--out", tmp_path / "new.pth"),
        ("calibrate", trained.model, "--out", labels),
        ("calibrate", trained.model, "--out", tmp_path / "other.pth"),
    ]:
        assert run_command(*arguments, path, "--data", data) == 1
        error = capsys.readouterr().err
        assert str(path) in error and "Testing on" not in error
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_the_outputs_of_an_export_can_be_written_twice(trained, exported, baseline, tmp_path):
    options = {"out": tmp_path / "out.json", "show_dir": tmp_path / "pictures", "report": tmp_path / "report"}
    for _ in range(2):
        evaluate_detector(exported, data=trained.data, save=tmp_path / "copy.onnx", **options)
    assert len(json.loads(options["out"].read_text())) == sum(map(len, baseline.evaluation.detections))
    assert len(list(options["show_dir"].iterdir())) == 8
    assert Detector(tmp_path / "copy.onnx").card == baseline.card


def test_training_calibrates_on_held_out_scans_and_calibrate_uses_the_same(trained, clean, tmp_path, capsys):
    data = ["--data", trained.data, "--clean", clean]
    options = ["--weights", trained.model, "--work-dir", tmp_path, "--epochs", 1, "--false-alarm-rate", 0.25]
    assert run_command("train", trained.config, *data, *options) == 0
    assert "95% confidence interval" in capsys.readouterr().out
    card = Checkpoint.read(tmp_path / "model.pth").card
    assert (card.calibration["method"], card.calibration["clean_count"]) == ("measured", 20)

    again = calibrate_detector(tmp_path / "model.pth", data=trained.data, clean=clean).card

    assert (again.calibration["false_alarm_rate"], again.calibration["clean_count"]) == (0.25, 20)
    assert again.threshold == pytest.approx(card.threshold, abs=0.03)
