"""`train_detector` and the train command on the real model, in this process."""

import functools
import json
import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import cv2
import mmdet
import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, MODELS

from crowd_yolo_mmdet import Detector, train_detector
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.apis.train_runtime import limit_workers
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.datasets import CrowdDataset
from crowd_yolo_mmdet.datasets.synthetic import CLASSES
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.models import CrowdWeightedYOLOV3Head

NECK_WEIGHT = "neck.cells.0.conv.weight"
NO_LEARNING = {"optim_wrapper.optimizer.lr": 0}


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def get_process_settings():
    return signal.getsignal(signal.SIGTERM), multiprocessing.get_start_method(allow_none=True), cv2.getNumThreads()


def test_the_api_runs_off_the_main_thread_silently_and_returns_its_results(trained, train_briefly, capfd, plots):
    settings = get_process_settings()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(train_briefly, NO_LEARNING, weights=trained.model, false_alarm_rate=0.2).result()
    assert get_process_settings() == settings
    assert capfd.readouterr().out == ""
    assert result.metrics["crowd/AP50"] == result.evaluation.compute_metrics()["AP50"] > 30
    assert result.card == Checkpoint.read(result.model_path).card
    assert result.card.calibration["false_alarm_rate"] == 0.2 and result.card.threshold and result.card.appearance
    assert result.image_count == 16 and result.curves_path.exists()
    assert [path.name for path in result.work_dir.glob("*.pth")] == ["model.pth"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minutes": 1, "epochs": 1}, "only one"),
        ({"minutes": 0}, "`minutes` must be a positive number, not 0"),
        ({"epochs": float("nan")}, "`epochs` must be a positive number, not nan"),
        ({"seed": -1}, "`seed` must be from 0"),
        ({"false_alarm_rate": 5}, "`false_alarm_rate`"),
        ({"auto_scale_lr": True}, "base_batch_size"),
    ],
)
def test_invalid_arguments_are_refused_before_any_work(train_briefly, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        train_briefly(**arguments)
    assert not list(tmp_path.iterdir())


def test_mmengines_hooks_work_together_in_a_shortened_run(train_briefly):
    options = {
        "train_cfg.max_epochs": 40,
        "train_cfg.val_interval": 1,
        "optim_wrapper.accumulative_counts": 2,
        "default_hooks.checkpoint.save_best": "crowd/AP50",
        "param_scheduler": [{"type": "ReduceOnPlateauLR", "monitor": "crowd/AP50", "rule": "greater"}],
        "custom_hooks": [
            {"type": "EMAHook"},
            {"type": "EarlyStoppingHook", "monitor": "crowd/AP50", "min_delta": 200, "patience": 2},
        ],
    }
    result = train_briefly(options, epochs=10)
    assert result.image_count == 3 * 8
    assert len(list(result.work_dir.glob("best_crowd_AP50_epoch_*.pth"))) == 1


def test_load_from_takes_a_url_and_validation_is_optional(trained, train_briefly, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=trained.model.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.pth"
        result = train_briefly({**NO_LEARNING, "load_from": url, "val_cfg": None})
    assert result.metrics == {} and result.evaluation is None and "the model has none" in caplog.text
    expected, actual = (Checkpoint.read(path).weights[NECK_WEIGHT] for path in (trained.model, result.model_path))
    assert torch.equal(actual, expected)


@MODELS.register_module(force=True)
class CustomHead(CrowdWeightedYOLOV3Head):
    pass


@DATASETS.register_module(force=True)
class CustomDataset(CrowdDataset):
    pass


def test_subclasses_keep_every_feature(trained, train_briefly):
    options = {f"{stage}_dataloader.dataset.type": "CustomDataset" for stage in ("train", "val")}
    result = train_briefly({**options, "model.bbox_head.type": "CustomHead"})
    stored = Checkpoint.read(result.model_path)
    assert type(stored.build("model")[0].bbox_head) is CustomHead
    key = "bbox_head.anchor_sizes"
    assert torch.equal(stored.weights[key], Checkpoint.read(trained.model).weights[key])
    assert result.card.threshold is not None
    assert len(Detector(result.model_path, runtime="torch")(trained.images[0], score_thr=0.001))


def test_fine_tuning_keeps_the_outputs_of_known_classes(trained, train_briefly, tmp_path):
    data = shutil.copytree(trained.data, tmp_path / "data")
    for path in data.glob("*/*.json"):
        labels = json.loads(path.read_text().replace('"knife"', '"sword"'))
        labels["categories"].append({"id": 99, "name": "axe"})
        path.write_text(json.dumps(labels))
    result = train_briefly(NO_LEARNING, weights=trained.model, data=data)
    stored, tuned = Checkpoint.read(trained.model), Checkpoint.read(result.model_path)
    assert tuned.classes == (*CLASSES[:2], "sword", *CLASSES[3:], "axe")
    before, after = (checkpoint.weights["bbox_head.convs_pred.0.weight"] for checkpoint in (stored, tuned))
    after = torch.cat([after[: 5 + 5], after[5 + 6 :]])
    assert [row for row in range(len(before)) if not torch.equal(before[row], after[row])] == [5 + 2]
    assert torch.equal(stored.weights[NECK_WEIGHT], tuned.weights[NECK_WEIGHT])


def test_a_checkpoint_of_another_backbone_is_refused(train_briefly, pytestconfig):
    with pytest.raises(InputError, match="its backbone is not this config's"):
        train_briefly(weights=pytestconfig.rootpath / "tests/stored/version2/model.pth")


def test_a_seed_fixes_the_result_and_no_run_overwrites_another(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["train", trained.config, "--data", trained.data, "--epochs", 2]
    for seed in (1, 1, 2):
        assert run_command(*command, "--seed", seed) == 0
    paths = [tmp_path / f"work_dirs/small_config{suffix}/model.pth" for suffix in ("", "-2", "-3")]
    first, same, other = (Checkpoint.read(path).weights[NECK_WEIGHT] for path in paths)
    assert torch.equal(first, same) and not torch.equal(first, other)
    content = paths[0].read_bytes()
    assert "AP50" in capsys.readouterr().out
    assert run_command(*command, "--work-dir", paths[0].parent) == 1
    assert "Choose another --work-dir, or continue that run with --resume" in capsys.readouterr().err
    assert run_command(*command, "--work-dir", paths[0].parent, "--resume") == 0
    assert paths[0].read_bytes() == content


def test_a_wrong_data_path_is_an_error_and_synthetic_data_is_announced(trained, tmp_path, monkeypatch, capsys):
    for module in ("apis.adapt", "datasets.dataset"):
        monkeypatch.setattr(f"crowd_yolo_mmdet.{module}.get_parcels_directory", lambda: trained.data)
    assert run_command("train", trained.config, "--work-dir", tmp_path, "--data", tmp_path / "nowhere") == 1
    error = capsys.readouterr().err
    assert "nowhere" in error and "synthetic" not in error
    assert run_command("train", trained.config, "--work-dir", tmp_path, "--epochs", 1) == 0
    lines = capsys.readouterr().err.splitlines()
    assert "synthetic parcels" in lines[0] and len(lines) < 10


def test_bad_images_are_all_named_before_training(trained, train_briefly, tmp_path):
    data = shutil.copytree(trained.data, tmp_path / "data")
    (data / "train/train_0001.jpg").write_bytes(b"")
    (data / "val/val_0002.jpg").write_bytes((data / "val/val_0002.jpg").read_bytes()[:4000])
    with pytest.raises(InputError, match=r"(?s)train_0001\.jpg.*val_0002\.jpg"):
        train_briefly(data=data)


@pytest.mark.parametrize(
    ("amp", "bf16", "expected"), [(True, None, torch.bfloat16), (False, True, torch.bfloat16), (False, False, None)]
)
def test_bfloat16_reaches_the_network_but_not_the_loss_or_validation(train_briefly, monkeypatch, amp, bf16, expected):
    if torch.cuda.is_available():
        pytest.skip("`amp` means float16 on a GPU")
    monkeypatch.setattr("crowd_yolo_mmdet.engine.precision.has_native_bf16", lambda _: not (amp or bf16))
    observed = set()

    def record(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            observed.add((module.training, output.dtype))
        elif type(module).__name__.endswith("Loss"):
            observed.add(("loss", output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(record):
        train_briefly({"model.bf16": bf16, "train_cfg.max_epochs": 1}, amp=amp)
    assert observed | {("loss", torch.float32)} == {
        (True, expected or torch.float32),
        (False, torch.float32),
        ("loss", torch.float32),
    }


def test_workers_are_limited_to_the_available_cpus(monkeypatch):
    monkeypatch.setattr("crowd_yolo_mmdet.apis.train_runtime.get_cpu_count", lambda: 3)
    cfg = load_config("crowd_yolov3_fast", {"train_dataloader.num_workers": 16, "val_dataloader.num_workers": 2})
    limit_workers(cfg)
    assert (cfg.train_dataloader.num_workers, cfg.val_dataloader.num_workers) == (3, 2)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_the_last_phase_has_larger_crops(train_briefly, worker_count):
    widths = []

    def record(module, inputs):
        if type(module).__name__ == "TimmBackbone" and module.training:
            widths.append(inputs[0].shape[-1])

    loader = {"train_dataloader.num_workers": worker_count, "train_dataloader.persistent_workers": True}
    hooks = [{"type": "LastPhaseHook", "share": 0.4}]
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        train_briefly({**loader, "train_cfg.max_epochs": 5, "custom_hooks": hooks})
    assert widths == [128, 128, 128, 192, 192]


def test_a_cap_on_the_resize_is_fitted_and_stored(trained, train_briefly, tmp_path):
    data = shutil.copytree(trained.data, tmp_path / "data")
    for path in data.glob("*/*.json"):  # scans of one scanner differ in length, but not in resolution
        labels = json.loads(path.read_text())
        for entry in labels["images"][::2]:
            file = next(data.rglob(entry["file_name"]))
            cv2.imwrite(
                str(file), np.pad(cv2.imread(str(file)), [(0, 0), (0, 1024 - entry["width"]), (0, 0)], "maximum")
            )
            entry["width"] = 1024
        path.write_text(json.dumps(labels))
    assert train_briefly(data=data).card.max_factor == 256 / 1024


def test_a_config_in_the_work_dir_is_not_overwritten(trained, tmp_path):
    config = tmp_path / "mine.py"
    config.write_text(content := f"_base_ = {str(trained.config)!r}  # a comment")
    train_detector(config, data=trained.data, work_dir=tmp_path, epochs=1)
    assert config.read_text() == content


def test_a_config_object_is_not_modified(trained, tmp_path):
    cfg = load_config(trained.config)
    content = cfg.to_dict()
    assert train_detector(cfg, data=[trained.data], work_dir=tmp_path, epochs=1).image_count == 8
    assert cfg.to_dict() == content


def test_mmdetections_train_script_runs_our_loop_and_hooks(trained, tmp_path, pytestconfig):
    options = [f"{stage}_dataloader.dataset.data_root={trained.data}" for stage in ("train", "val")]
    options += ["train_cfg.type=TimeBudgetTrainLoop", "train_cfg.epochs=2"]
    script = f"{mmdet.__path__[0]}/.mim/tools/train.py"
    command = [sys.executable, script, trained.config, "--work-dir", tmp_path, "--cfg-options", *options]
    completed = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=600)
    assert completed.returncode == 0, completed.stderr
    card = Checkpoint.read(tmp_path / "model.pth").card
    assert (card.classes, card.scale, card.max_size) == (CLASSES, 256, 256) and card.threshold is not None
    assert (tmp_path / "curves.png").exists()
    with pytest.raises(InputError, match="does not describe its model"):
        Detector(tmp_path / "epoch_200.pth")
    saved = tmp_path / "saved.pth"
    assert run_command("test", trained.config, tmp_path / "epoch_200.pth", "--data", trained.data, "--save", saved) == 0
    assert Detector(saved, runtime="torch").classes == CLASSES
