import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.logging import MMLogger
from mmengine.runner import Runner

from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.engine.hooks import LastPhaseHook, cpu_tuning
from crowd_yolo_mmdet.errors import InputError

STATEFUL = {
    "param_scheduler": [
        {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 30},
        {"type": "ExponentialLR", "gamma": 0.9},
    ],
    "custom_hooks": [{"type": "EMAHook", "momentum": 0.1}],
    "train_cfg.val_interval": 2,
}


def interrupt_at(runner, iteration):
    runner.recorder.on_iteration = lambda _: runner.iter + 1 == iteration and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match=r"resume\.pth"):
        runner.train()


def read_weight(path):
    return Checkpoint.read(path).weights["weight"].item()


@pytest.mark.parametrize(("iteration", "epochs"), [(14, None), (12, None), (16, None), (40, None), (7, 3)])
def test_a_resumed_run_ends_as_an_uninterrupted_one(build_runner, tmp_path, plots, iteration, epochs):
    whole = build_runner({**STATEFUL, "work_dir": str(tmp_path / "whole")}, epochs=epochs)
    whole.train()
    handler = signal.getsignal(signal.SIGINT)
    first = build_runner(STATEFUL, epochs=epochs)
    interrupt_at(first, iteration)
    assert signal.getsignal(signal.SIGINT) is handler and (tmp_path / "curves.png").exists()
    second = build_runner({**STATEFUL, "resume": True}, epochs=epochs)
    second.train()
    assert first.recorder.rates + second.recorder.rates == whole.recorder.rates
    assert read_weight(tmp_path / "model.pth") == read_weight(tmp_path / "whole/model.pth")
    assert not (tmp_path / "resume.pth").exists()
    whole_curve, _, resumed_curve = (list(figure.axes[0].lines[0].get_ydata()) for figure in plots)
    assert resumed_curve == whole_curve


def test_sigterm_ends_a_validation_at_once_with_the_run_saved(build_runner, tmp_path):
    runner = build_runner()
    runner.val_evaluator.metrics[0].compute_metrics = lambda _: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt, match=r"resume\.pth"):
        runner.train()
    assert Checkpoint.read(tmp_path / "resume.pth").training["iter"] == 4


def test_a_process_forked_during_training_can_be_terminated(build_runner):
    exit_codes = []

    def fork_and_terminate(_):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        process.start()
        process.terminate()
        process.join()
        exit_codes.append(process.exitcode)

    runner = build_runner(epochs=0.5)
    runner.recorder.on_iteration = fork_and_terminate
    runner.train()
    assert exit_codes == [-signal.SIGTERM] * 2


def test_the_hooks_resume_under_mmengines_runner_and_loop(build_runner, tmp_path):
    interrupt_at(build_runner(runner_class=Runner), 14)
    stored = read_weight(tmp_path / "resume.pth")
    runner = build_runner({"resume": True, "optim_wrapper.optimizer.lr": 0}, runner_class=Runner)
    runner.train()
    assert runner.recorder.epochs[0] == 3 and runner.iter == 40
    assert runner.recorder.rates[0] == 0.01 and read_weight(tmp_path / "model.pth") != stored


def test_mmengines_runner_does_not_overwrite_an_earlier_model(build_runner, tmp_path):
    (tmp_path / "model.pth").write_bytes(b"earlier")
    runner = build_runner(runner_class=Runner)
    runner.train()
    assert (tmp_path / "model.pth").read_bytes() == b"earlier"
    assert read_weight(Path(runner.log_dir, "model.pth")) == runner.model.weight.item()


def test_resuming_with_another_schedule_is_refused(build_runner):
    interrupt_at(build_runner(), 2)
    with pytest.raises(InputError, match="had 40 iterations with 4 per epoch, and this one has 20 with 2"):
        build_runner({"resume": True, "train_dataloader.batch_size": 2}).train()


def test_the_best_score_survives_a_resume(build_runner, tmp_path):
    options = {"default_hooks.checkpoint": {"type": "CheckpointHook", "save_best": "toy/acc"}}
    interrupt_at(build_runner({**options, "val_evaluator.scores": [9]}), 6)
    build_runner({**options, "resume": True}).train()
    assert [path.name for path in tmp_path.glob("best*")] == ["best_toy_acc_epoch_1.pth"]


def test_the_model_file_has_the_averaged_weights_that_were_validated(build_runner, tmp_path):
    runner = build_runner(STATEFUL)
    runner.train()
    validated = runner.message_hub.get_scalar("val/toy/weight").current()
    assert read_weight(tmp_path / "model.pth") == validated != runner.model.weight.item()


@pytest.mark.parametrize("log_key", ["loss", "loss_cls", None])
def test_a_diverging_run_stops_and_saves_nothing(build_runner, tmp_path, log_key):
    runner = build_runner({"model.log_key": log_key, "optim_wrapper.optimizer.lr": 1e30})
    with pytest.raises(InputError, match=f"diverged at iteration {2 if log_key else 4}.*Lower the learning rate"):
        runner.train()
    assert not list(tmp_path.glob("*.pth"))


def test_the_plot_has_each_loss_and_validation(build_runner, tmp_path, plots):
    build_runner({"val_evaluator.scores": [1, 2], "train_cfg.val_interval": 5}).train()
    ((loss_axes, metric_axes),) = (figure.axes for figure in plots)
    assert loss_axes.lines[1].get_xydata()[0].tolist() == [1, 9] and len(loss_axes.lines[1].get_xydata()) == 40
    assert metric_axes.lines[0].get_xydata().tolist() == [[20, 1], [40, 2]]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_needs_neither_a_logged_loss_nor_validation(build_runner, tmp_path, plots):
    runner = build_runner({"model.log_key": None, "val_cfg": None}, epochs=1)
    runner.train()
    assert runner.iter == 4 and read_weight(tmp_path / "model.pth") > 0 and (tmp_path / "curves.png").exists()


def test_losses_are_read_from_the_device_only_at_intervals(build_runner, monkeypatch):
    options = {
        "train_dataloader.dataset": {"type": "ToyDataset", "size": 50},
        "default_hooks.runtime_info": {"type": "DeferredRuntimeInfoHook", "interval": 20},
        "default_hooks.logger": {"type": "LoggerHook", "interval": 30},
        "train_cfg.max_epochs": 1,
    }
    runner = build_runner(options)
    reads = set()
    for name in ("item", "tolist", "__float__", "__bool__"):

        def read(tensor, method=getattr(torch.Tensor, name)):  # noqa: B008
            if tensor.is_floating_point() and tensor.ndim == 0:
                reads.add(runner.iter + 1)
            return method(tensor)

        monkeypatch.setattr(torch.Tensor, name, read)
    runner.train()
    assert reads == {1, 21, 30, 50}
    assert len(runner.message_hub.get_scalar("train/loss").data[0]) == 50


def test_the_last_epochs_have_larger_crops_and_no_overlays(parcels, mmdet_scope):
    dataset = DATASETS.build({**load_config("crowd_yolov3_fast").train_dataloader.dataset, "data_root": str(parcels)})
    hook = LastPhaseHook(share=0.3, growth=1.5)
    runner = SimpleNamespace(train_dataloader=SimpleNamespace(dataset=dataset), max_epochs=10)
    runner.logger = MMLogger.get_current_instance()
    observed = []
    for runner.epoch in range(10):
        hook.before_train_epoch(runner)
        observed.append((dataset[0]["inputs"].shape[1], "Overlay" in repr(dataset.pipeline)))
    assert dataset.pipeline.transforms[2].tilt == 0
    assert observed == [(192, True)] * 7 + [(288, False)] * 3


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_threads():
    return set(Path("/proc/self/task").iterdir())


def is_spin_throttled():
    return any(thread.name == "spin-throttle" for thread in threading.enumerate())


@pytest.fixture
def four_threads(monkeypatch):
    """Torch has four threads on what seem to be four CPUs."""
    if sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("the hook acts on a CPU under Linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(("minutes", "expected"), [(None, 3), (5, 2)])
def test_cpu_tuning_follows_the_quota_and_the_load(four_threads, monkeypatch, minutes, expected):
    load = SimpleNamespace(cores=0)
    monkeypatch.setattr(cpu_tuning, "get_cpu_count", lambda: 3)
    monkeypatch.setattr(cpu_tuning, "measure_foreign_load", lambda stop: None if stop.wait(0.01) else load.cores)
    hook = cpu_tuning.CpuTuningHook()
    runner = SimpleNamespace(train_loop=SimpleNamespace(minutes=minutes))
    hook.before_train(runner)
    try:
        for load.cores, thread_count in [(1.2, 3), (1.7, expected), (0, 3), (2, expected)]:
            wait_until(lambda: is_spin_throttled() == (load.cores > 1.5))
            hook.before_train_iter(runner, 0)
            assert torch.get_num_threads() == thread_count
    finally:
        hook.after_run(runner)
    assert torch.get_num_threads() == 4 and not is_spin_throttled()


def test_the_spin_throttle_holds_more_openmp_threads_than_cpus(four_threads):
    initial = list_threads()
    throttle = cpu_tuning.SpinThrottle()
    throttle.set_enabled(True)
    try:
        wait_until(lambda: len(list_threads() - initial) == 2 + 6)
    finally:
        throttle.set_enabled(False)
    wait_until(lambda: not list_threads() - initial)
