"""Finds packages without `pkg_resources` and `pkgutil.find_loader`, which setuptools and Python have removed."""

from importlib.util import find_spec
from pathlib import Path

import mmengine.config.config
import mmengine.hub.hub
import mmengine.model.utils
import mmengine.optim.optimizer.default_constructor
import mmengine.utils.dl_utils.misc
import mmengine.utils.package_utils


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def get_installed_path(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"a config inherits from {package}, which is not installed")
    return str(Path(spec.origin).parent)


def mmcv_full_available() -> bool:
    return is_installed("mmcv") and is_installed("mmcv._ext")


def install() -> None:
    # Each of these modules holds its own reference.
    for module in (
        mmengine.config.config,
        mmengine.hub.hub,
        mmengine.model.utils,
        mmengine.optim.optimizer.default_constructor,
        mmengine.utils,
        mmengine.utils.dl_utils,
        mmengine.utils.dl_utils.misc,
        mmengine.utils.package_utils,
    ):
        for function in (is_installed, get_installed_path, mmcv_full_available):
            if hasattr(module, function.__name__):
                setattr(module, function.__name__, function)
