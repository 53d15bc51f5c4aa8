"""A one-weight model, to test loops and hooks in milliseconds, and a short run of the real one."""

import copy
import itertools
import uuid

import pytest
import torch
from mmdet.registry import DATASETS, HOOKS, METRICS, MODELS
from mmengine import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel

from crowd_yolo_mmdet import train_detector
from crowd_yolo_mmdet.apis.train_runtime import configure_hooks, drop_incomplete_stages
from crowd_yolo_mmdet.engine.runner import CrowdRunner


@DATASETS.register_module(force=True)
class ToyDataset:
    metainfo = {"classes": ("knife",)}  # noqa: RUF012

    def __init__(self, size=4):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"inputs": torch.tensor(float(index))}


@MODELS.register_module(force=True)
class ToyModel(BaseModel):
    """Its loss does not depend on the batch, so a resumed run must repeat an uninterrupted one exactly."""

    def __init__(self, log_key="loss"):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.log_key = log_key

    def forward(self, inputs, mode="tensor"):
        return {"loss": (self.weight - 3).square()} if mode == "loss" else [{"weight": self.weight.item()}]

    def train_step(self, data, optim_wrapper):
        loss = super().train_step(data, optim_wrapper)["loss"]
        return self.log_key and {self.log_key: loss}


@METRICS.register_module(force=True)
class ToyMetric(BaseMetric):
    """Reports the given scores in turn, and then repeats the last."""

    default_prefix = "toy"

    def __init__(self, scores=(1,)):
        super().__init__()
        self.scores = itertools.chain(scores, itertools.repeat(scores[-1]))

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        return {"acc": float(next(self.scores)), "weight": results[0]["weight"]}


@HOOKS.register_module(force=True)
class RecorderHook(Hook):
    def __init__(self):
        self.rates = []
        self.epochs = []
        self.samples = []
        self.validations = []
        self.on_iteration = lambda runner: None

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.rates.append(runner.optim_wrapper.get_lr()["lr"][0])
        self.epochs.append(runner.epoch)
        self.samples.extend(map(int, data_batch["inputs"]))

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.on_iteration(runner)

    def after_val_epoch(self, runner, metrics=None):
        self.validations.append(runner.iter)


@pytest.fixture
def build_runner(tmp_path):
    """Builds a runner with the hooks that `train_detector` adds. Ten epochs have four iterations each."""

    def build(options=None, minutes=None, epochs=None, runner_class=CrowdRunner):
        loader = {"dataset": {"type": "ToyDataset"}, "sampler": {"type": "DefaultSampler"}, "batch_size": 1}
        cfg = Config(
            {
                "default_scope": "mmdet",
                "experiment_name": uuid.uuid4().hex,
                "launcher": "none",
                "work_dir": str(tmp_path),
                "randomness": {"seed": 0},
                "model": {"type": "ToyModel"},
                "train_dataloader": loader,
                "val_dataloader": loader,
                "train_cfg": {"type": "EpochBasedTrainLoop", "max_epochs": 10},
                "val_cfg": {},
                "val_evaluator": {"type": "ToyMetric"},
                "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9}},
            }
        )
        cfg.merge_from_dict(copy.deepcopy(options or {}))
        drop_incomplete_stages(cfg)
        configure_hooks(cfg, {}, has_limit=bool(minutes or epochs))
        runner = runner_class.from_cfg(cfg)
        runner.minutes = minutes
        runner.epochs = epochs
        runner.recorder = RecorderHook()
        runner.register_hook(runner.recorder)
        return runner

    return build


@pytest.fixture(autouse=True)
def skip_plots(request, monkeypatch):
    """Drawing takes longer than most of these runs. A test that takes the `plots` fixture draws."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("crowd_yolo_mmdet.engine.hooks.curves.plot_training_curves", lambda *arguments: None)


@pytest.fixture
def plots(monkeypatch):
    """The figures that are saved."""
    from matplotlib.figure import Figure

    figures = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    return figures


@pytest.fixture
def train_briefly(trained, tmp_path):
    """Calls `train_detector` on the small config for two iterations."""

    def train(options=None, **arguments):
        arguments = {"data": trained.data, "work_dir": tmp_path / "run", **arguments}
        return train_detector(trained.config, cfg_options={"train_cfg.max_epochs": 2, **(options or {})}, **arguments)

    return train
