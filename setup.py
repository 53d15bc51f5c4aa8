"""Installs `configs/` inside the package, and the startup hook beside it. The metadata is in pyproject.toml."""

from setuptools import Distribution, find_namespace_packages, setup

CONFIGS = "crowd_yolo_mmdet.configs"
AUTOLOAD = "crowd_yolo_mmdet/compat/autoload"


class DistributionWithData(Distribution):
    has_data = Distribution.has_data_files  # the name that editable installs look up


setup(
    packages=[
        *find_namespace_packages(include=["crowd_yolo_mmdet*"], exclude=["*.__pycache__", "*.autoload"]),
        CONFIGS,
        f"{CONFIGS}._base_",
        f"{CONFIGS}.compose",
    ],
    package_dir={CONFIGS: "configs"},
    # A wheel's `purelib` directory is installed at the top of site-packages, where Python runs .pth files.
    data_files=[("../purelib", [f"{AUTOLOAD}/crowd_yolo_mmdet.pth", f"{AUTOLOAD}/crowd_yolo_mmdet_autoload.py"])],
    distclass=DistributionWithData,
)
