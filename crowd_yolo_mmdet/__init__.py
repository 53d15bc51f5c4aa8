"""Crowd-YOLOv3 for MMDetection: finds restricted items in X-ray scans, above all where they overlap.

Importing this package registers its modules with MMDetection. That takes effect as soon as `mmdet` itself is imported,
so that checking labels or running an exported model does not wait for torch to load.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

__version__ = "0.3.0"
# Public names, and the modules that they are imported from on first use.
_LAZY_EXPORTS = {
    "Detector": ".inference.detector",
    "calibrate_detector": ".apis.calibrate",
    "evaluate_detector": ".apis.evaluate",
    "export_onnx": ".apis.export",
    "train_detector": ".apis.train",
}
__all__ = list(_LAZY_EXPORTS)


def _patch_mmengine(_: ModuleType) -> None:
    import_module(".compat", __name__).install()


def _register_modules(_: ModuleType) -> None:
    for name in ("models", "datasets", "engine", "evaluation.metric"):
        import_module(f".{name}", __name__)


def __getattr__(name: str) -> Any:
    if name in _LAZY_EXPORTS:
        return getattr(import_module(_LAZY_EXPORTS[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register_post_import_hook(_patch_mmengine, "mmengine")
register_post_import_hook(_register_modules, "mmdet")
