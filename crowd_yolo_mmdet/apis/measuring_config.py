"""Evaluating a checkpoint with a config: through `Detector`, or in MMEngine's test loop."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcv.transforms import LoadAnnotations
from mmdet.engine import DetVisualizationHook
from mmdet.registry import DATASETS
from mmengine import Config, MMLogger
from mmengine.dist import is_main_process
from mmengine.hooks import Hook, ProfilerHook
from mmengine.runner import TestLoop
from mmengine.utils import is_method_overridden

from ..checkpoint.file import Checkpoint, load_state_dict_strict, to_serializable
from ..datasets import CrowdDataset, ImInfoResize, LoadScan, PackCrowdInputs
from ..engine.distributed import init_distributed
from ..engine.runner import CrowdRunner
from ..errors import InputError
from ..evaluation.metric import CrowdMetric, find_crowd_metric, to_annotated_image
from ..evaluation.scoring import Evaluation
from ..inference.detector import Detector
from ..models import CrowdYOLOV3
from ..ops.im_info import STRIDE
from ..progress import ProgressBar
from .adapt import adapt_config
from .configs import find_configs_by_type, is_config_of, load_config, resolve_class
from .measuring import Backend, DataPaths, Measurement, evaluate_scans

logger = logging.getLogger(__name__)

_DETECTOR_PIPELINE = [LoadScan, ImInfoResize, PackCrowdInputs]
_TEST_STAGES = (
    *(stage for stage in Hook.stages if "test" in stage or stage.endswith("_run")),
    *("_before_epoch", "_after_epoch", "_before_iter", "_after_iter"),
)


class _ProgressHook(Hook):
    def __init__(self, bar: ProgressBar) -> None:
        self.bar = bar

    def after_test_iter(self, runner: Any, batch_idx: int, **_: Any) -> None:
        self.bar.show((batch_idx + 1) / len(runner.test_dataloader))


def measure_config(
    config: str | Path,
    model: Path,
    *,
    data: DataPaths | None,
    clean: str | Path | None,
    split: str | None,
    bit_depth: int | None,
    false_per_image: float | None = None,
    backend: Backend | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    work_dir: str | Path | None = None,
    launcher: str = "none",
) -> Measurement:
    """Run the weights in `model` as `config` describes. The arguments are those of `evaluate_detector`."""
    cfg = load_config(config, cfg_options)
    init_distributed(launcher, cfg)
    stored = Checkpoint.read(model)
    metric_options: dict[str, Any] = {} if false_per_image is None else {"false_per_image": false_per_image}
    if stored.card is not None:
        metric_options |= {"threshold": stored.card.threshold, "class_thresholds": stored.card.class_thresholds}
    card = adapt_config(
        cfg,
        "test",
        data=data,
        clean=clean,
        bit_depth=bit_depth,
        split=split,
        checkpoint=stored,
        checkpoint_path=model,
        keep_resize=any("pipeline" in key for key in cfg_options or ()),
        metric_options=metric_options,
    ).card
    checkpoint = replace(stored, card=card, description=to_serializable(cfg.model), classes=card.classes, training=None)
    measurement = Measurement(
        model, card, card.category_ids, None, checkpoint=checkpoint, is_main_process=is_main_process()
    )

    if backend != "mmengine":
        try:
            _check_detector_support(cfg, work_dir)
            detector = _open_detector(checkpoint, model)
        except InputError as error:
            if backend == "detector":
                raise InputError(f"`backend=detector` cannot run this test: {error}") from error
            logger.info(f"Testing in MMEngine's loop: {error}.")
        else:
            return replace(measurement, evaluation=_run_detector(cfg, detector))
    evaluation, other_metrics = _run_test_loop(cfg, checkpoint, model, work_dir)
    return replace(measurement, evaluation=evaluation, other_metrics=other_metrics)


def read_test_data(config: str | Path) -> tuple[DataPaths | None, str | None]:
    """The path and split that the test data set of `config` reads. The path is None for the synthetic parcels."""
    datasets = find_configs_by_type(load_config(config).get("test_dataloader"), CrowdDataset)
    if len(datasets) != 1:
        raise InputError(f"{config}: an export cannot run on the config's own data set; give the scans as `data`")
    root = datasets[0].get("data_root")
    if ann_file := datasets[0].get("ann_file"):
        return Path(root or "", ann_file), datasets[0].get("split") or "all"
    return root, datasets[0].get("split") or "val"


def _check_detector_support(cfg: Config, work_dir: str | Path | None) -> None:
    """Raise InputError if the config's test loop does something that `Detector` does not."""
    dataset = cfg.test_dataloader.dataset
    pipeline = [resolve_class(step) for step in dataset.get("pipeline", ()) if not is_config_of(step, LoadAnnotations)]
    pad_size_divisor = (cfg.model.get("data_preprocessor") or {}).get("pad_size_divisor", 1)
    loop = {"type": "TestLoop", **(cfg.get("test_cfg") or {})}
    evaluator = cfg.get("test_evaluator")
    metrics = list(map(resolve_class, evaluator)) if isinstance(evaluator, list) else None
    hooks = _find_test_hooks(cfg)
    differences = {
        "`work_dir` keeps the log of that loop": work_dir is not None,
        "there are several processes": cfg.launcher != "none",
        "the config's model is not CrowdYOLOV3": resolve_class(cfg.model) is not CrowdYOLOV3,
        "the config has its own data set": not is_config_of(dataset, CrowdDataset),
        "the config has its own test pipeline": pipeline != _DETECTOR_PIPELINE,
        "the config has its own padding": STRIDE % pad_size_divisor != 0,
        "the config has its own test loop": resolve_class(loop) is not TestLoop or loop.get("fp16"),
        "the config has other metrics than CrowdMetric": metrics != [CrowdMetric],
        f"the config has the hook {', '.join(hooks)}": hooks,
    }
    if cause := next((cause for cause, applies in differences.items() if applies), None):
        raise InputError(cause)


def _find_test_hooks(cfg: Config) -> list[str]:
    """The types of the config's hooks that would have an effect during a test."""
    hooks = [*(cfg.get("default_hooks") or {}).values(), *(cfg.get("custom_hooks") or ())]
    typed_hooks = (hook for hook in hooks if hook and "type" in hook)
    return [getattr(hook["type"], "__name__", hook["type"]) for hook in typed_hooks if _affects_test(hook)]


def _affects_test(hook: Mapping[str, Any]) -> bool:
    hook_class = resolve_class(hook)
    if hook_class is DetVisualizationHook:
        return hook.get("draw", False)
    if hook_class is None or hook_class is ProfilerHook:
        return True
    # MMEngine's other hooks and ours time, log and tune, or swap in averaged weights, which a checkpoint already holds.
    is_builtin = hook_class.__module__.startswith(("mmengine.", "crowd_yolo_mmdet."))
    return not is_builtin and any(is_method_overridden(stage, Hook, hook_class) for stage in _TEST_STAGES)


def _open_detector(checkpoint: Checkpoint, source: Path) -> Detector:
    """A `Detector` of the config's model, which may differ from the stored description in its test settings."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pth")
        checkpoint.write(path)
        try:
            return Detector(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), str(source))) from error


def _run_detector(cfg: Config, detector: Detector) -> Evaluation:
    mmengine_logger = MMLogger.get_current_instance()
    level = mmengine_logger.level
    mmengine_logger.setLevel(logging.ERROR)  # `adapt_config` has logged the labels' notices
    try:
        dataset = DATASETS.build({**cfg.test_dataloader.dataset, "pipeline": []})
    finally:
        mmengine_logger.setLevel(level)
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    scans = [to_annotated_image(info) for info in infos if not info.get("is_clean")]
    clean_scans = [to_annotated_image(info) for info in infos if info.get("is_clean")]
    return evaluate_scans(detector, scans, clean_scans, cfg.test_evaluator[0].get("false_per_image", 1.0))


def _run_test_loop(
    cfg: Config, checkpoint: Checkpoint, source: Path, work_dir: str | Path | None
) -> tuple[Evaluation | None, dict[str, float]]:
    """Returns the evaluation of the config's `CrowdMetric`, and the results of its other metrics."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        cfg.work_dir = str(work_dir or temporary_directory)
        runner = CrowdRunner.from_cfg(cfg)
        load_state_dict_strict(runner.unwrapped_model, checkpoint.weights, source)
        with ProgressBar("testing", 1, visible=is_main_process()) as bar:
            runner.register_hook(_ProgressHook(bar))
            metrics = runner.test()
    metric = find_crowd_metric(runner.test_loop)
    if metric is None:
        return None, metrics
    return metric.evaluation, {name: value for name, value in metrics.items() if name.split("/")[0] != metric.prefix}
