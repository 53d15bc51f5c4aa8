"""`train_detector`: from a config and a data set to a finished run."""

import copy
import logging
import math
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import cv2
from mmengine import Config
from mmengine.dist import broadcast_object_list, is_main_process

from ..checkpoint.file import Checkpoint
from ..checkpoint.metadata import ModelCard
from ..engine.distributed import init_distributed
from ..engine.model_card import get_model_card, set_model_card
from ..engine.runner import CrowdRunner
from ..engine.schedule import START_TIME_KEY, get_time
from ..engine.training_state import IMAGE_COUNT_KEY, OPTIONS_KEY, VALIDATION_HISTORY_KEY
from ..engine.work_dir import CURVES_FILE, MODEL_FILE, RESUME_FILE, find_latest_work_dir, lock_work_dir
from ..errors import InputError
from ..evaluation.calibration import check_target, inherit_trained_scans
from ..evaluation.metric import find_crowd_metric
from ..evaluation.scoring import Evaluation
from . import train_runtime
from .adapt import adapt_config
from .configs import load_config
from .stored_layers import keep_stored_layers, keep_stored_optimization

logger = logging.getLogger(__name__)

# Giving either option of a pair to a resumed run discards the stored values of both.
_EXCLUSIVE_OPTIONS = (("minutes", "epochs"), ("false_alarm_rate", "false_per_image"))


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train_detector`.

    Attributes:
        work_dir: The run's directory.
        card: The metadata that `model.pth` stores, with the calibrated threshold.
        metrics: The results of the last validation by name, such as "crowd/AP50".
        evaluation: Its details, on the main process, if the config has a `CrowdMetric`.
        image_count: The number of images trained on, including those before an interruption.
        elapsed_seconds: The duration of the run, likewise.

    For a run that had already finished, only `work_dir` and `card` are filled in.
    """

    work_dir: Path
    card: ModelCard
    metrics: dict[str, float]
    evaluation: Evaluation | None = None
    image_count: int = 0
    elapsed_seconds: float = 0

    @property
    def model_path(self) -> Path:
        return self.work_dir / MODEL_FILE

    @property
    def curves_path(self) -> Path:
        return self.work_dir / CURVES_FILE


@dataclass(frozen=True)
class _RememberedOptions:
    """The arguments that a resumed run keeps unless they are given again, as the plain data that it stores."""

    data: str | list[str] | None
    clean: str | None
    minutes: float | None
    epochs: float | None
    seed: int | None
    bit_depth: int | None
    false_alarm_rate: float | None
    false_per_image: float | None
    amp: bool | None

    def __post_init__(self) -> None:
        check_target(self.false_alarm_rate, self.false_per_image)
        if self.minutes is not None and self.epochs is not None:
            raise InputError("`minutes` and `epochs` both set the length of the run. Give only one")
        for name, value in (("minutes", self.minutes), ("epochs", self.epochs)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"`{name}` must be a positive number, not {value}")
        if self.seed is not None and not 0 <= self.seed < 2**31:
            raise InputError(f"`seed` must be from 0 to {2**31 - 1}, not {self.seed}")

    def fill_from(self, stored: Mapping[str, Any]) -> Self:
        given = {name for name, value in asdict(self).items() if value is not None}
        given |= {name for pair in _EXCLUSIVE_OPTIONS if given & set(pair) for name in pair}
        return replace(self, **{name: stored.get(name) for name in asdict(self).keys() - given})


def train_detector(
    config: str | Path | Config,
    *,
    data: str | Path | Sequence[str | Path] | None = None,
    clean: str | Path | None = None,
    work_dir: str | Path | None = None,
    minutes: float | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    weights: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    bit_depth: int | None = None,
    false_alarm_rate: float | None = None,
    false_per_image: float | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: Literal["none", "pytorch", "slurm", "mpi"] = "none",
    start_time: float | None = None,
) -> TrainingResult:
    """Train any MMDetection detector, and write `model.pth` to the run's directory.

    It runs on any thread, one run at a time, since MMEngine's current scope and logger are global.

    Args:
        config: A config, its file, or the name of a built-in one.
        data: One or several labelled data sets. By default the config's own.
        clean: A directory of unlabelled scans without restricted objects.
        work_dir: By default the config's, or else the first free one of work_dirs/CONFIG, CONFIG-2 and so on.
        minutes: Fit the whole run to this wall-clock time.
        epochs: Or fit the schedule to this number of passes over the data.
        seed: By default the config's, or else 0.
        weights: The path or URL of a checkpoint to fine-tune. By default the config's `load_from`.
        resume: Continue the run in `work_dir`, or the one in this file.
        amp: Use mixed precision: float16 on a GPU, and bfloat16 on a CPU.
        auto_scale_lr: Scale the learning rate by the config's `auto_scale_lr`.
        bit_depth: Of images deeper than 8 bits. By default it is inferred from the data.
        false_alarm_rate: Calibrate the threshold so that this fraction of clean scans alarm. By default 0.05.
        false_per_image: Or calibrate it for this number of false positives per image.
        cfg_options: Values that override the config's, by dotted key.
        launcher: What started this process, in a distributed run.
        start_time: The `time.monotonic()` from which `minutes` counts. By default, now.

    Raises:
        InputError: If an argument, the config or the data cannot be used, or training diverges.
        KeyboardInterrupt: On SIGINT or SIGTERM on the main thread, after `resume.pth` has been saved.
    """
    start_time = get_time() if start_time is None else start_time
    options = _RememberedOptions(
        data=_resolve_paths(data),
        clean=None if clean is None else str(Path(clean).resolve()),
        minutes=minutes,
        epochs=epochs,
        seed=seed,
        bit_depth=bit_depth,
        false_alarm_rate=false_alarm_rate,
        false_per_image=false_per_image,
        amp=amp or None,
    )
    if isinstance(config, Config):
        cfg = copy.deepcopy(config)
        cfg.merge_from_dict(dict(cfg_options or {}))
    else:
        cfg = load_config(config, cfg_options)
    if missing := [key for key in ("model", "train_cfg", "optim_wrapper") if not cfg.get(key)]:
        raise InputError(f"{cfg.filename}: the config defines no {missing[0]}, so it cannot be trained")
    if auto_scale_lr:
        train_runtime.enable_auto_scale_lr(cfg)
    init_distributed(launcher, cfg)

    name = Path(cfg.filename or "run").stem
    resuming = bool(resume or cfg.get("resume"))
    resume_file = Path(resume) if not isinstance(resume, bool) else None
    if cfg.get("resume") and cfg.get("load_from") and not resume:  # MMEngine's way to name the file
        resume_file = Path(cfg.load_from)
    requested = work_dir or cfg.get("work_dir")
    if resuming and not requested:
        requested = resume_file.parent if resume_file else find_latest_work_dir(name)
    with _enter_work_dir(Path(requested) if requested else None, name, resuming) as directory:
        if (model_path := directory / MODEL_FILE).exists():
            logger.info(f"That run has finished: its model is {model_path}. To train it further, pass it as `weights`.")
            return TrainingResult(directory, _read_card(model_path), {})
        cfg.work_dir = str(directory)
        if resume_file is None and (directory / RESUME_FILE).exists():
            resume_file = directory / RESUME_FILE
        if resuming and resume_file is None:
            logger.info(f"There is no checkpoint in {directory} yet, so training starts afresh.")
        cfg.resume = resume_file is not None
        with _restore_process_settings():
            return _run_training(
                cfg, options, resume_file or weights or cfg.get("load_from"), cfg_options or {}, start_time
            )


def _resolve_paths(data: str | Path | Sequence[str | Path] | None) -> str | list[str] | None:
    if isinstance(data, str | Path):
        return str(Path(data).resolve())
    return None if data is None else [str(Path(path).resolve()) for path in data]


def _read_card(path: Path) -> ModelCard:
    if (card := Checkpoint.read(path).card) is None:
        raise InputError(f"{path}: not a model of this package. Choose another `work_dir`")
    return card


@contextmanager
def _enter_work_dir(requested: Path | None, name: str, resuming: bool) -> Iterator[Path]:
    """Lock the run's directory on the main process, and yield it on all."""
    with ExitStack() as stack:
        directories = [stack.enter_context(lock_work_dir(requested, name, resuming)) if is_main_process() else Path()]
        broadcast_object_list(directories)
        yield directories[0]


@contextmanager
def _restore_process_settings() -> Iterator[None]:
    """Undo what MMEngine's Runner sets for the whole process."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    opencv_thread_count = cv2.getNumThreads()
    try:
        yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        cv2.setNumThreads(opencv_thread_count)


def _run_training(
    cfg: Config,
    options: _RememberedOptions,
    source: str | Path | None,
    cfg_options: Mapping[str, Any],
    start_time: float,
) -> TrainingResult:
    """Train in `cfg.work_dir`. `source` is the checkpoint to resume if `cfg.resume` is set, or else to fine-tune."""
    checkpoint = Checkpoint.read(source) if source else None
    previous_seconds = 0.0
    if checkpoint is not None:
        keep_stored_layers(cfg, checkpoint, source)
        if cfg.resume:
            if checkpoint.training is None:
                raise InputError(f"{source}: not a {RESUME_FILE}. To start a new run from it, pass it as `weights`")
            options = options.fill_from(checkpoint.training["notes"])
            previous_seconds = checkpoint.training["seconds"]
            keep_stored_optimization(cfg, checkpoint)
        else:  # explicit options override the stored layers too
            cfg.merge_from_dict(
                {key: value for key, value in cfg_options.items() if key.startswith(("model.", "input_size."))}
            )
    card = _configure_run(cfg, options, checkpoint, source)

    runner = CrowdRunner.from_cfg(cfg)
    runner.minutes = options.minutes
    runner.epochs = options.epochs
    runner.initial_checkpoint = None if checkpoint is None else (checkpoint, source)
    del checkpoint  # the runner frees it once it is loaded
    set_model_card(runner, card)
    hub = runner.message_hub
    hub.update_info_dict({START_TIME_KEY: start_time, OPTIONS_KEY: asdict(options)}, resumed=False)
    runner.train()

    metric = find_crowd_metric(runner.val_loop)
    history = hub.get_info(VALIDATION_HISTORY_KEY)
    result = TrainingResult(
        work_dir=Path(cfg.work_dir),
        card=get_model_card(runner) or card,
        metrics=history[-1][1] if history else {},
        evaluation=metric.evaluation if metric else None,
        image_count=hub.get_info(IMAGE_COUNT_KEY, 0),
        elapsed_seconds=get_time() - start_time + previous_seconds,
    )
    if options.minutes is not None and runner.iter < len(runner.train_dataloader):
        logger.warning(
            f"`minutes={options.minutes:g}` allowed only {runner.iter} iterations, less than one pass over the data, "
            "so the model is undertrained"
        )
    if result.card.threshold is None and is_main_process():
        logger.warning("no validation gave a score threshold, so the model has none. Set one with `calibrate`")
    minutes = result.elapsed_seconds / 60
    logger.info(f"Saw {result.image_count:,} images in {minutes:.1f} minutes. Model: {result.model_path}")
    return result


def _configure_run(
    cfg: Config, options: _RememberedOptions, checkpoint: Checkpoint | None, source: str | Path | None
) -> ModelCard:
    """Edit `cfg` for this run, and return the card of its model."""
    train_runtime.drop_incomplete_stages(cfg)
    rate = {} if options.false_alarm_rate is None else {"false_alarm_rate": options.false_alarm_rate}
    fppi = {} if options.false_per_image is None else {"false_per_image": options.false_per_image}
    adapted = adapt_config(
        cfg,
        "resume" if cfg.resume else "train",
        data=options.data,
        clean=options.clean,
        bit_depth=options.bit_depth,
        checkpoint=checkpoint,
        checkpoint_path=source,
        dataset_options=rate,
        metric_options=fppi,
    )
    cfg.load_from = None
    train_runtime.configure_hooks(cfg, rate | fppi, has_limit=(options.minutes or options.epochs) is not None)
    train_runtime.configure_seed(cfg, options.seed)
    train_runtime.configure_precision(cfg, bool(options.amp))
    train_runtime.limit_workers(cfg)
    return inherit_trained_scans(adapted.card, checkpoint.card if checkpoint else None)
