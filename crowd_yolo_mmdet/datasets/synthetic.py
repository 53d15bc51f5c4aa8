"""Synthetic parcels, for trying the detector without data: translucent shapes whose transmissions multiply."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

CLASSES = ("iron-shell lighter", "black-nail lighter", "knife", "battery", "scissors")
SPLITS = {"train": 640, "val": 96}
_VERSION = 2  # increment it when the drawing changes, so that cached parcels are drawn again

# Transmission of blue, green and red. Scanners show metal as blue, organic matter as orange and mixtures as green.
STEEL, DENSE, ORGANIC, MIXED = (0.80, 0.42, 0.22), (0.25, 0.16, 0.12), (0.42, 0.72, 0.96), (0.50, 0.78, 0.45)


def _make_rectangle(x1: float, y1: float, x2: float, y2: float) -> np.ndarray:
    return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])


def _make_ring(x: float, y: float, outer: float, inner: float = 0) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 20)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    return np.vstack([circle * outer, circle[::-1] * inner]) + np.array([x, y])


# For each class: the range of its length in pixels, and its components as (outline in units of that length, material).
_Components = Sequence[tuple[np.ndarray, tuple[float, float, float]]]
_BLADE = np.array([(-0.2, 0.06), (-0.2, 0.17), (0.5, -0.14)])
_OBJECTS: tuple[tuple[tuple[int, int], _Components], ...] = (
    ((34, 50), [(_make_rectangle(-0.5, -0.32, 0.5, 0.32), STEEL), (_make_rectangle(0.15, -0.32, 0.5, 0.32), STEEL)]),
    ((38, 56), [(_make_rectangle(-0.5, -0.17, 0.5, 0.17), ORGANIC), (_make_rectangle(0.2, -0.1, 0.5, 0.1), DENSE)]),
    ((70, 120), [(_make_rectangle(-0.5, -0.07, -0.1, 0.07), MIXED), (np.array([(-0.2, -0.1), (0.3, -0.1), (0.5, 0.08), (-0.2, 0.08)]), STEEL)]),  # noqa: E501
    ((36, 64), [(_make_rectangle(-0.5, -0.3, 0.5, 0.3), MIXED), (_make_rectangle(-0.42, -0.24, 0.42, -0.04), DENSE), (_make_rectangle(-0.42, 0.04, 0.42, 0.24), DENSE)]),  # noqa: E501
    ((60, 100), [(_BLADE, STEEL), (_BLADE * (1, -1), STEEL), (_make_ring(-0.34, 0.17, 0.16, 0.1), STEEL), (_make_ring(-0.34, -0.17, 0.16, 0.1), STEEL)]),  # noqa: E501
)  # fmt: skip


def _draw_shape(image: np.ndarray, outline: np.ndarray, transmission: np.ndarray) -> None:
    mask = np.zeros(image.shape[:2], np.uint8)
    cv2.fillPoly(mask, [np.round((outline - 0.5) * 16).astype(np.int32)], 255, cv2.LINE_AA, shift=4)
    x, y, width, height = cv2.boundingRect(mask)
    window = np.s_[y : y + height, x : x + width]
    image[window] *= 1 - mask[window][..., None] * ((1 - transmission) / 255).astype(np.float32)


def _sample_rotation(random: np.random.Generator) -> np.ndarray:
    angle = random.uniform(0, 2 * np.pi)
    return np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])


def draw_parcel(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, list[int], list[np.ndarray]]:
    """One parcel: its BGR image, (N, 4) boxes, N labels and N convex hulls. About one in ten is clean."""
    size = np.array([random.integers(380, 481), random.integers(260, 381)])
    image = np.ones((size[1], size[0], 3), np.float32)
    _draw_shape(
        image, _make_rectangle(*random.uniform(4, 24, 2), *size - random.uniform(4, 24, 2)), np.power(ORGANIC, 0.18)
    )
    for _ in range(random.integers(4, 10)):  # harmless goods
        shape = _make_ring(0, 0, 0.5) if random.random() < 0.5 else _make_rectangle(-0.5, -0.5, 0.5, 0.5)
        outline = shape * random.uniform(12, 130, 2) @ _sample_rotation(random) + random.uniform(60, size - 60)
        material = (ORGANIC, ORGANIC, MIXED, STEEL)[random.integers(4)]
        _draw_shape(image, outline, np.power(material, random.uniform(0.1, 0.4)))

    boxes: list[list[float]] = []
    hulls = []
    labels, center = [], size / 2
    for _ in range(0 if random.random() < 0.1 else random.integers(2, 9)):
        labels.append(int(random.integers(len(CLASSES))))
        lengths, components = _OBJECTS[labels[-1]]
        piled = len(boxes) > 0 and random.random() < 0.16
        center = (center + random.normal(0, 13, 2) if piled else random.uniform(64, size - 64)).clip(64, size - 64)
        pose, thickness = random.uniform(*lengths) * _sample_rotation(random), random.uniform(0.7, 1.1)
        outlines = [outline @ pose + center for outline, _ in components]
        for outline, (_, material) in zip(outlines, components, strict=True):
            _draw_shape(image, outline, np.power(material, thickness))
        points = np.vstack(outlines)
        boxes.append([*points.min(0), *points.max(0)])
        hulls.append(points[cv2.convexHull(points.astype(np.float32), returnPoints=False).ravel().astype(int)])
    noise = 2 * random.standard_normal((*image.shape[:2], 1), np.float32)
    return (image * 255 + noise).clip(0, 255).astype(np.uint8), np.array(boxes).reshape(-1, 4), labels, hulls


def write_parcels(directory: Path, splits: dict[str, int] = SPLITS, seed: int = 0) -> None:
    """Write each split as a directory of JPEG files with COCO labels."""
    random = np.random.default_rng(seed)
    for split, count in splits.items():
        (directory / split).mkdir(parents=True)
        images: list[dict] = []
        annotations: list[dict] = []
        for index in range(count):
            image, boxes, labels, hulls = draw_parcel(random)
            name = f"{split}_{index:04}.jpg"
            cv2.imencode(".jpg", image)[1].tofile(directory / split / name)
            images.append({"id": index, "file_name": name, "height": image.shape[0], "width": image.shape[1]})
            xywh_boxes = np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].round(1)
            for box, label, hull in zip(xywh_boxes, labels, hulls, strict=True):
                annotation = {"image_id": index, "category_id": label + 1, "bbox": box.tolist(), "iscrowd": 0}
                annotation["segmentation"] = [hull.round(1).ravel().tolist()]
                annotations.append({"id": len(annotations) + 1, "area": box[2] * box[3], **annotation})
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / split / "_annotations.coco.json").write_text(json.dumps(content))


def get_parcels_directory() -> Path:
    """The built-in parcels, drawn into the user's cache directory on first use."""
    directory = user_cache_path("crowd_yolo_mmdet", ensure_exists=True) / f"parcels-{_VERSION}"
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
                write_parcels(Path(scratch, "parcels"))
                Path(scratch, "parcels").rename(directory)
    return directory
