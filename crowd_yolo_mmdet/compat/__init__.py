"""Patches that make the OpenMMLab releases run on current Python and torch, without a compiler.

No other package patches upstream code.
"""

from importlib import import_module


def install() -> None:
    """Apply the patches. Called once, after mmengine has been imported."""
    from . import checkpoints, config_files, mmcv_ops, mmdet_patches, packages

    for module in (packages, config_files, mmcv_ops, checkpoints, mmdet_patches):
        module.install()


# Triggers `install` now. From the import statements of a submodule, it would find that submodule partly initialized.
import_module("mmengine")
