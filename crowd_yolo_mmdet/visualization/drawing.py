"""Boxes and captions drawn on scans. The font is a packaged Noto Sans CJK, so Chinese names show on any machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import cv2
import numpy as np
from noto_cjk_sans_jp_regular import FONT_PATH
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ..ops.overlap import crowd_flags

if TYPE_CHECKING:  # `Detections.plot` imports this module
    from ..records import AnnotatedImage, Detections

# Dark enough to carry white text and to stand out on the pale orange, green and blue of an X-ray scan.
PALETTE = (
    *("#d11f2f", "#1558d6", "#8a2bc2", "#0b7d3e", "#c8157f", "#007a8a"),
    *("#a85400", "#27277a", "#66700a", "#7a1238", "#46566b", "#6b4226"),
)
IGNORED_COLOR = "#6e7781"
_LEGEND_COLOR = "#1c2430"
_MIN_FONT_SIZE = 11


@dataclass
class BoxOverlay:
    """A box to draw. Its caption comes in words, each of which is rendered once and cached."""

    box: Sequence[float]
    color: str
    caption: tuple[str, ...] = ()
    dashed: bool = False
    polygon: np.ndarray | None = None  # (K, 2) vertices, drawn as a thinner line


def draw_detections(image: np.ndarray, detections: Detections) -> np.ndarray:
    """A copy of the BGR image with each detection's box, class, score and oriented box. Crowded ones are dashed."""
    is_crowded = crowd_flags(detections.boxes).tolist()
    overlays = []
    for index, (label, score) in enumerate(zip(detections.labels.tolist(), detections.scores.tolist(), strict=True)):
        caption = (detections.classes[label], f"{score:.2f}")
        polygon = None if detections.oriented_boxes is None else get_corners(detections.oriented_boxes[index])
        overlays.append(BoxOverlay(detections.boxes[index], get_color(label), caption, is_crowded[index], polygon))
    return draw_overlays(image, overlays, "dashed: crowded" if any(is_crowded) else "")


def draw_ground_truth(image: np.ndarray, scan: AnnotatedImage, classes: Sequence[str]) -> np.ndarray:
    """A copy of the BGR image with each labelled box, class and polygon. Crowded ones are dashed."""
    overlays = []
    for index, label in enumerate(scan.labels.tolist()):
        color, suffix = (IGNORED_COLOR, ("(ignored)",)) if scan.ignored[index] else (get_color(label), ())
        polygon = scan.polygons[index] if scan.polygons else None
        overlays.append(BoxOverlay(scan.boxes[index], color, (classes[label], *suffix), scan.crowd[index], polygon))
    return draw_overlays(image, overlays, "dashed: crowded" if scan.crowd.any() else "")


def draw_overlays(image: np.ndarray, overlays: Sequence[BoxOverlay], legend: str = "") -> np.ndarray:
    """A copy of the BGR image with `overlays`, the first on top, and `legend` in the bottom left corner."""
    picture = image.copy()
    height, width = picture.shape[:2]
    boxes = np.nan_to_num(np.array([overlay.box for overlay in overlays], np.float64).reshape(-1, 4))
    boxes = boxes.clip(0, [width - 1, height - 1] * 2).round().astype(int)
    font_size = _choose_font_size(height, width, boxes)
    pairs: list[tuple[BoxOverlay, list]] = list(zip(overlays, boxes.tolist(), strict=True))
    for overlay, box in reversed(pairs):
        _draw_outline(picture, box, overlay, thickness=font_size // 6)
    if legend:
        corner = [0, height - 1] * 2
        pairs.append((BoxOverlay(corner, _LEGEND_COLOR, (legend,)), corner))
    is_covered = np.zeros((height, width), bool)
    captions = []
    for overlay, box in pairs:
        if overlay.caption:
            words = [_render_word(word, font_size, overlay.color) for word in overlay.caption]
            caption = np.hstack(words)[:height, :width]
            region = _find_caption_region(box, caption.shape[:2], is_covered)
            is_covered[region] = True
            captions.append((region, caption))
    for region, caption in reversed(captions):
        picture[region] = caption
    return picture


def get_color(label: int) -> str:
    return PALETTE[label % len(PALETTE)]


def get_corners(oriented_box: np.ndarray) -> np.ndarray:
    """The (4, 2) vertices of a row of `Detections.oriented_boxes`."""
    center_x, center_y, length, width, angle = oriented_box.tolist()
    return cv2.boxPoints(((center_x, center_y), (length, width), angle)).astype(np.float64)


def _choose_font_size(height: int, width: int, boxes: np.ndarray) -> int:
    """Text grows with the resolution, but not with the length of a strip or the empty area of a large frame."""
    size = min(max(height, width), 1.5 * min(height, width)) / 48
    if len(boxes):
        size = min(size, max(14, math.sqrt(np.median((boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1))) / 4))
    return max(_MIN_FONT_SIZE, round(size))


def _draw_outline(picture: np.ndarray, box: list[int], overlay: BoxOverlay, thickness: int) -> None:
    x1, y1, x2, y2 = box
    color = ImageColor.getrgb(overlay.color)[::-1]
    region = picture[y1 : y2 + 1, x1 : x2 + 1]
    for view in (region, region.swapaxes(0, 1)):
        is_drawn = np.arange(view.shape[1]) // (2 * thickness) % 3 < (2 if overlay.dashed else 3)
        view[:thickness, is_drawn] = view[-thickness:, is_drawn] = color
    if overlay.polygon is not None:
        # Fixed-point coordinates with 4 fractional bits, in which integers are pixel centers.
        vertices = np.round((np.nan_to_num(overlay.polygon).clip(-(2**24), 2**24) - 0.5) * 16).astype(np.int32)
        cv2.polylines(picture, [vertices], True, color, max(1, thickness // 2), cv2.LINE_AA, shift=4)


def _find_caption_region(box: list[int], shape: tuple[int, ...], is_covered: np.ndarray) -> tuple[slice, slice]:
    """The least covered region for a caption along the top or bottom of its box, within the picture."""
    x1, y1, _, y2 = box
    height, width = shape
    left = min(x1, is_covered.shape[1] - width)
    tops = [min(max(top, 0), len(is_covered) - height) for top in (y1 - height, y2 + 1, y1, y2 + 1 - height)]
    regions = [(slice(top, top + height), slice(left, left + width)) for top in tops]
    return min(regions, key=lambda region: np.count_nonzero(is_covered[region]))


@lru_cache(maxsize=32)
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(FONT_PATH), size)


@lru_cache(maxsize=2048)
def _render_word(text: str, size: int, color: str) -> np.ndarray:
    """White text on `color`, as a BGR image whose height depends on `size` alone."""
    font = _load_font(size)
    margin = size // 5
    text = " ".join(text.split())
    tile = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, round(1.3 * size)), color)
    ImageDraw.Draw(tile).text((margin, size), text, "white", font, anchor="ls")
    return np.asarray(tile)[..., ::-1].copy()
