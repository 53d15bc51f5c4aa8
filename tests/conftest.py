import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

from crowd_yolo_mmdet.ops.overlap import crowd_flags
from crowd_yolo_mmdet.records import AnnotatedImage, Detections

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def isolate_user_cache(tmp_path_factory):
    """Keeps traced graphs and synthetic parcels out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and the independent scorer, which is not part of the project."""
    directory = ROOT.parent / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("the real data sets are absent")
    return directory


@pytest.fixture(scope="session")
def parcels(tmp_path_factory):
    """A small set of synthetic parcels."""
    from crowd_yolo_mmdet.datasets.synthetic import write_parcels

    directory = tmp_path_factory.mktemp("parcels")
    write_parcels(directory, {"train": 32, "val": 8}, seed=1)
    return directory


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A `model.pth` that detects objects, and the parcels that it has overfitted."""
    from crowd_yolo_mmdet.annotations import load_split
    from crowd_yolo_mmdet.cli import main
    from crowd_yolo_mmdet.datasets.synthetic import write_parcels

    # Parallel workers share one model. CROWD_YOLO_TEST_MODEL names a directory that keeps it between test runs.
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    directory = Path(os.environ.get("CROWD_YOLO_TEST_MODEL", default))
    config = ROOT / "tests/small_config.py"
    with FileLock(f"{directory}.lock"):
        if not (directory / "model.pth").exists():
            shutil.rmtree(directory / "data", ignore_errors=True)
            write_parcels(directory / "data", {"train": 8}, seed=2)
            write_parcels(directory / "data", {"val": 8}, seed=2)
            assert main(["train", str(config), "--data", str(directory / "data"), "--work-dir", str(directory)]) == 0
    images = [scan.path for scan in load_split(directory / "data", "val").scans if len(scan.boxes)]
    return SimpleNamespace(config=config, model=directory / "model.pth", data=directory / "data", images=images)


@pytest.fixture
def mmdet_scope():
    """Our components are registered, and names are looked up as in a config."""
    from mmengine.registry import init_default_scope

    import crowd_yolo_mmdet.models  # noqa: F401

    init_default_scope("mmdet")


class SampleFactory:
    """Builds scans and detections, from short rows or at random."""

    classes = ("knife", "剪刀", "lighter")

    def make_image(self, *rows, ignored=(), path="scan.png"):
        """Each row is `(x1, y1, x2, y2, label)`; `ignored` lists rows."""
        table = np.array(rows, float).reshape(-1, 5)
        mask = np.isin(np.arange(len(table)), ignored)
        boxes = table[:, :4]
        return AnnotatedImage(Path(path), 200, 150, boxes, table[:, 4].astype(np.int64), crowd_flags(boxes, mask), mask)

    def make_detections(self, *rows, classes=classes):
        """Each row is `(x1, y1, x2, y2, label, score)`."""
        table = np.array(rows, np.float32).reshape(-1, 6)
        table = table[np.argsort(-table[:, 5], kind="stable")]
        return Detections(table[:, :4], table[:, 5], table[:, 4].astype(np.int64), tuple(classes))

    def perturb_boxes(self, scan, rng, classes=classes):
        """Up to three jittered copies of each box and some false positives, on a grid so that ties occur."""
        rows = np.column_stack([scan.boxes, scan.labels]).repeat(rng.integers(0, 4, len(scan.boxes)), 0)
        rows[:, :4] += (rng.uniform(-0.2, 0.2, (len(rows), 4)) * np.tile(rows[:, 2:4] - rows[:, :2], 2)).round()
        rows[rng.random(len(rows)) < 0.15, 4] = rng.integers(len(classes))
        rows = np.vstack([rows, self._sample_boxes(rng, rng.integers(0, 3))])
        return self.make_detections(*np.column_stack([rows, rng.integers(1, 50, len(rows)) / 50]), classes=classes)

    def make_split(self, seed, size=30, ignored_fraction=0.15):
        rng = np.random.default_rng(seed)
        scans = []
        for index in range(size):
            rows = self._sample_boxes(rng, rng.integers(0, 7))
            ignored = np.flatnonzero(rng.random(len(rows)) < ignored_fraction)
            scans.append(self.make_image(*rows, ignored=ignored, path=f"scans/{index}.png"))
        return scans, [self.perturb_boxes(scan, rng) for scan in scans]

    def _sample_boxes(self, rng, count):
        corners = rng.integers(0, 12, (count, 2)) * 5.0
        return np.column_stack([corners, corners + rng.integers(2, 12, (count, 2)) * 5, rng.integers(0, 3, count)])


@pytest.fixture
def factory():
    return SampleFactory()
