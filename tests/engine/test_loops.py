"""The time-budgeted loops, against MMEngine's own loops and beside its hooks."""

import json
import logging

import pytest
import torch
from mmdet.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from crowd_yolo_mmdet.compat.checkpoints import load
from crowd_yolo_mmdet.engine.runner import CrowdRunner
from crowd_yolo_mmdet.engine.schedule import START_TIME_KEY
from crowd_yolo_mmdet.errors import InputError

RUNNERS = (CrowdRunner, Runner)
ITER_LOOP = {"_delete_": True, "type": "IterBasedTrainLoop", "max_iters": 40, "val_interval": 8}
SCHEDULERS = [
    {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 6},
    {"type": "MultiStepLR", "milestones": [5, 8]},
]


class Clock:
    """Advances only when the model runs."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr("crowd_yolo_mmdet.engine.schedule.monotonic", lambda: self.now)
        monkeypatch.setattr("crowd_yolo_mmdet.progress.monotonic", lambda: self.now)

    def attach(self, runner, get_train_seconds, validation_seconds=0):
        def advance(model, *_):
            self.now += get_train_seconds() if model.training else validation_seconds

        runner.model.register_forward_hook(advance)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        {"train_cfg.val_interval": 3, "train_cfg.val_begin": 4, "train_cfg.dynamic_intervals": [(8, 1)]},
        {"train_cfg": ITER_LOOP | {"val_begin": 9}, "train_dataloader.sampler.type": "InfiniteSampler"},
        {"optim_wrapper.accumulative_counts": 3},
    ],
    ids=["epochs", "iterations", "accumulation"],
)
def test_without_a_limit_the_loops_equal_mmengines(build_runner, options):
    schedulers = SCHEDULERS[:1] if "train_cfg" in options else SCHEDULERS
    ours, upstream = (build_runner({**options, "param_scheduler": schedulers}, runner_class=c) for c in RUNNERS)
    assert torch.equal(ours.train().weight, upstream.train().weight)
    assert type(upstream.train_loop) in (EpochBasedTrainLoop, IterBasedTrainLoop)
    assert type(ours.train_loop) is not type(upstream.train_loop)
    for name in ("rates", "epochs", "validations"):
        assert getattr(ours.recorder, name) == getattr(upstream.recorder, name)


@pytest.mark.parametrize(("epochs", "expected"), [(2.5, [5, 3, 2]), (20, [40, 24, 16])])
def test_epochs_fit_the_whole_schedule(build_runner, epochs, expected):
    runner = build_runner({"param_scheduler": SCHEDULERS[1:]}, epochs=epochs)
    runner.train()
    assert runner.recorder.rates == pytest.approx([1e-2] * expected[0] + [1e-3] * expected[1] + [1e-4] * expected[2])
    assert runner.recorder.validations[-1] == runner.iter == 4 * epochs


@pytest.mark.parametrize("loop", [{}, {"train_cfg": ITER_LOOP}], ids=["epochs", "iterations"])
@pytest.mark.parametrize("iteration_seconds", [0.5, 7])
def test_minutes_bound_the_run_with_its_startup_and_last_validation(build_runner, clock, loop, iteration_seconds):
    decay = {"type": "LinearLR", "start_factor": 1, "end_factor": 0, "by_epoch": False}
    runner = build_runner({**loop, "param_scheduler": decay}, minutes=3)
    runner.message_hub.update_info(START_TIME_KEY, -20)
    # The last quarter is twice as slow, as with larger crops.
    clock.attach(runner, lambda: iteration_seconds * (1 + (runner.train_loop.schedule.fraction > 0.75)), 3)
    runner.train()
    assert 180 - 10 - 2 * iteration_seconds < 20 + clock.now <= 180 - 2
    assert runner.recorder.validations == [runner.iter]
    assert runner.recorder.rates[0] == 0.01 and runner.recorder.rates[-1] < 0.002


def test_a_timed_run_validates_as_often_as_it_can_afford(build_runner, clock):
    runner = build_runner(minutes=10)
    clock.attach(runner, lambda: 2, validation_seconds=2)
    runner.train()
    assert len(runner.recorder.validations) - 1 == int(0.05 * 600 / 8)


def test_the_time_remaining_follows_a_change_of_pipeline(build_runner, clock, caplog, monkeypatch):
    monkeypatch.setattr("crowd_yolo_mmdet.progress._LOG_INTERVAL_SECONDS", 0)
    runner = build_runner()
    clock.attach(runner, lambda: 1 if runner.epoch < 7 else 3)
    runner.recorder.on_iteration = lambda _: (
        runner.iter == 27 and setattr(runner.train_dataloader.dataset, "pipeline", 1)
    )
    with caplog.at_level(logging.INFO, "crowd_yolo_mmdet"):
        runner.train()
    line = next(message for message in caplog.messages if "step 31 " in message)
    assert "0:00:27 left" in line or "0:00:28 left" in line  # nine iterations of three seconds, rounded up


@pytest.mark.parametrize("limit", [{}, {"epochs": 8}, {"minutes": 5}], ids=["none", "epochs", "minutes"])
def test_early_stopping_and_save_best_see_the_validations(build_runner, clock, tmp_path, limit):
    options = {
        "val_evaluator.scores": [1, 3, 2],
        "custom_hooks": [{"type": "EarlyStoppingHook", "monitor": "toy/acc", "patience": 2}],
        "default_hooks.checkpoint": {"type": "CheckpointHook", "save_best": "toy/acc"},
    }
    runner = build_runner(options, **limit)
    clock.attach(runner, lambda: 1, validation_seconds=1)
    runner.train()
    assert len(runner.recorder.validations) == 4 and runner.recorder.validations[-1] == runner.iter
    best, final = sorted(tmp_path.glob("*.pth"))
    assert best.name.startswith("best_toy_acc") and final.name == "model.pth"
    assert load(best)["meta"]["iter"] == runner.recorder.validations[1]


@pytest.mark.parametrize("epochs", [None, 5])
def test_a_plateau_scheduler_steps(build_runner, epochs):
    plateau = {"type": "ReduceOnPlateauLR", "monitor": "toy/acc", "rule": "greater", "patience": 1}
    runner = build_runner({"param_scheduler": plateau}, epochs=epochs)
    runner.train()
    assert runner.recorder.rates[:20] == pytest.approx([1e-2] * 12 + [1e-3] * 8)


@pytest.mark.parametrize("limit", [{"epochs": 1.25}, {"epochs": 30.25}, {"minutes": 2}])
def test_gradients_accumulate_in_a_run_of_any_length(build_runner, clock, limit):
    runner = build_runner({"optim_wrapper.accumulative_counts": 2}, **limit)
    clock.attach(runner, lambda: 1)
    weights = set()
    runner.recorder.on_iteration = lambda _: weights.add(runner.model.weight.item())
    runner.train()
    update_count = len(weights - {0})
    assert update_count == (runner.iter // 2 if "minutes" in limit else (4 * limit["epochs"] + 1) // 2)


@pytest.mark.parametrize("loop", [{}, {"train_cfg": ITER_LOOP}], ids=["epochs", "iterations"])
def test_an_infinite_sampler_ends_and_reshuffles(build_runner, loop):
    runner = build_runner({**loop, "train_dataloader.sampler.type": "InfiniteSampler"})
    runner.train()
    passes = [tuple(runner.recorder.samples[start : start + 4]) for start in range(0, 40, 4)]
    assert runner.iter == 40 and all(sorted(order) == [0, 1, 2, 3] for order in passes) and len(set(passes)) > 3


@LOOPS.register_module(force=True)
class CountingLoop(EpochBasedTrainLoop):
    def __init__(self, runner, dataloader, max_epochs, increment):
        super().__init__(runner, dataloader, max_epochs)
        self.increment = increment
        self.total = 0

    def run_iter(self, idx, data_batch):
        self.total += self.increment
        super().run_iter(idx, data_batch)


@LOOPS.register_module(force=True)
class RewrittenLoop(CountingLoop):
    """Calls the upstream methods directly, as a loop that was copied from them does."""

    run = EpochBasedTrainLoop.run
    run_epoch = EpochBasedTrainLoop.run_epoch


@pytest.mark.parametrize("name", ["CountingLoop", "RewrittenLoop"])
@pytest.mark.parametrize("epochs", [None, 2])
def test_a_configs_own_loop_runs(build_runner, tmp_path, name, epochs):
    runner = build_runner({"train_cfg.type": name, "train_cfg.increment": 10}, epochs=epochs)
    runner.train()
    assert runner.train_loop.total == 10 * 4 * (epochs or 10)
    assert epochs or type(runner.train_loop) is LOOPS.get(name)
    assert runner.recorder.validations[-1] == runner.iter and (tmp_path / "model.pth").exists()


def test_a_limit_on_an_unrelated_loop_is_refused(build_runner):
    LOOPS.register_module("UnrelatedLoop", module=BaseLoop, force=True)
    with pytest.raises(InputError, match="subclass of EpochBasedTrainLoop or IterBasedTrainLoop, not UnrelatedLoop"):
        build_runner({"train_cfg.type": "UnrelatedLoop"}, minutes=1).train()


def test_the_registered_loop_runs_under_mmengines_runner(build_runner):
    options = {"train_cfg.type": "TimeBudgetTrainLoop", "train_cfg.epochs": 20, "param_scheduler": SCHEDULERS[1:]}
    runner = build_runner(options, runner_class=Runner)
    runner.train()
    assert runner.recorder.rates == pytest.approx([1e-2] * 40 + [1e-3] * 24 + [1e-4] * 16)


def test_a_compressed_schedule_saves_checkpoints_by_real_passes(build_runner, tmp_path):
    build_runner({"default_hooks.checkpoint": {"type": "CheckpointHook", "interval": 1}}, epochs=2).train()
    assert sorted(load(path)["meta"]["iter"] for path in tmp_path.glob("epoch_*")) == [4, 8]


@pytest.mark.parametrize(("epochs", "expected"), [(0.07, [7]), (0.45, [20, 40])])
def test_a_shortened_run_logs_its_loss_to_tensorboard(build_runner, tmp_path, epochs, expected):
    options = {
        "train_dataloader.dataset": {"type": "ToyDataset", "size": 100},
        "default_hooks.logger": {"type": "LoggerHook", "interval": 20},
        "visualizer": {
            "type": "Visualizer",
            "vis_backends": [{"type": "TensorboardVisBackend"}, {"type": "LocalVisBackend"}],
        },
    }
    build_runner(options, epochs=epochs).train()
    directory = next(tmp_path.glob("*/vis_data"))
    assert [event.step for event in EventAccumulator(str(directory)).Reload().Scalars("loss")] == expected
    records = map(json.loads, (directory / "scalars.json").read_text().splitlines())
    assert [record["iter"] for record in records if "loss" in record] == expected
