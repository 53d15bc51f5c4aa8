"""Plausibility checks: whether decoded pixels are a scan, and one like those that a model was trained on.

They use 64 by 64 sampled pixels of a (H, W, 3) uint8 BGR image, so their cost is independent of its size.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from .integrity import MIN_MISSING_FRACTION

MIN_EDGE_LENGTH = 32

_SAMPLE_SIZE = (64, 64)
_FOREGROUND_CONTRAST = 32  # difference from the background, in any channel
_MIN_FOREGROUND_SAMPLES = 256
_MIN_CHROMA = 12  # difference between channels; compression leaves less in a grayscale image
_BLACK_LEVEL = 8
_DARK_LEVEL = 80
_FILL_VALUES = (0, 128)  # an unwritten buffer, and what JPEG decoders substitute for missing data
_MAX_MARGIN_SHIFT = 24
_OUTLIER_PERCENT = 5
_PALE_LEVEL = 215  # of red or blue
_MIN_TINT = 16  # difference between red and blue
_MIN_TINTED_SAMPLES = 32

# For a model that stores no statistics. It reads any grayscale scan, and any scan brighter than a quarter of white.
_DEFAULT_APPEARANCE = {
    "white_level": 92,
    "background_level": 224,
    "color_fraction": [0.0, 1.0],
    "black_fraction": [0.0, 1.0],
    "margin_shift": 255,
    "warm_fraction": 0.0,
}


class ImageStatistics(NamedTuple):
    """Levels are from 0 to 255. The fractions are of the foreground, so that white margins do not change them."""

    is_blank: bool
    has_equal_rows: bool
    white_level: int  # 99th percentile of the brightest channel
    background_level: int  # 90th percentile of the darkest channel
    inverted_background_level: int  # `background_level` of the negative image
    border_level: int  # median of the brightest channel along the edges
    color_fraction: float
    black_fraction: float
    warm_fraction: float  # of the pale, tinted pixels, those with more red than blue; 0.5 if there are too few
    missing_fraction: float  # of the rows, which hold only a fill value
    margin_shift: int  # difference between the colors of flat top and bottom margins
    chroma: int  # the greatest difference between the channels of a pixel


def measure_statistics(image: np.ndarray) -> ImageStatistics:
    sample = _sample_pixels(image)
    missing_fraction = _measure_missing_fraction(sample)
    statistics, foreground_count, background = _measure_sample(sample, missing_fraction)
    if foreground_count >= _MIN_FOREGROUND_SAMPLES:
        return statistics
    # The image is blank, or the content is a small part of it.
    if (content := _crop_to_content(image, sample, background)) is None:
        return statistics._replace(is_blank=True)
    content_statistics, _, _ = _measure_sample(_sample_pixels(content), missing_fraction)
    return statistics._replace(
        color_fraction=content_statistics.color_fraction,
        black_fraction=content_statistics.black_fraction,
        warm_fraction=content_statistics.warm_fraction,
    )


def summarize_appearance(statistics: Sequence[ImageStatistics]) -> dict[str, Any] | None:
    """What a set of scans looks like, as plain data. Its most unusual 5% do not widen the description."""
    statistics = [each for each in statistics if not each.is_blank]
    if not statistics:
        return None

    def get_range(field: str) -> list[float]:
        values = sorted(getattr(each, field) for each in statistics)
        outlier_count = min(-(-len(values) * _OUTLIER_PERCENT // 100), (len(values) - 1) // 4)
        return [round(values[outlier_count], 4), round(values[-1 - outlier_count], 4)]

    return {
        "white_level": get_range("white_level")[0],
        "background_level": get_range("background_level")[0],
        "color_fraction": get_range("color_fraction"),
        "black_fraction": get_range("black_fraction"),
        "margin_shift": get_range("margin_shift")[1],
        "warm_fraction": get_range("warm_fraction")[0],
    }


def find_content_error(width: int, height: int, statistics: ImageStatistics) -> str | None:
    """Why an image is no scan for any model, or None."""
    if min(width, height) < MIN_EDGE_LENGTH:
        return f"the image is {width}×{height}; a scan has at least {MIN_EDGE_LENGTH} pixels on each edge"
    if statistics.is_blank:
        return f"the image is blank: it has no content, and a level of about {statistics.white_level} of 255"
    if statistics.has_equal_rows:
        return "every row of the image is the same, as when the belt has stopped"
    if statistics.missing_fraction > MIN_MISSING_FRACTION:
        return f"the image is incomplete: {statistics.missing_fraction:.0%} of its rows are uniformly black or gray"
    return None


def find_appearance_error(statistics: ImageStatistics, appearance: Mapping[str, Any] | None) -> str | None:
    """How an image differs beyond doubt from the scans that `summarize_appearance` described, or None."""
    reference = "an empty X-ray is white" if appearance is None else "the training scans are not"
    expected: Mapping[str, Any] = appearance or _DEFAULT_APPEARANCE
    min_color_fraction, max_color_fraction = expected["color_fraction"]
    min_black_fraction, max_black_fraction = expected["black_fraction"]
    # Dark backgrounds are common among grayscale radiographs, so without statistics only color scans are judged.
    if (appearance is not None or statistics.color_fraction > 0.1) and _is_inverted(statistics, expected):
        return f"the image looks inverted, with a dark background, and {reference}"
    if is_too_dark(statistics, expected):
        return (
            f"the image is too dark, with a peak level of {statistics.white_level} of 255, and {reference}; "
            "if it has more than 8 bits, set `bit_depth` to the scanner's"
        )
    if statistics.black_fraction > 0.15 + 4 * max_black_fraction:
        return f"the image looks inverted or incomplete: {statistics.black_fraction:.0%} of its content is black"
    if (
        min_black_fraction > 0.15
        and statistics.black_fraction < min_black_fraction / 8
        and statistics.border_level > 200
    ):
        return "the image looks inverted: its background is white, and that of the training scans is black"
    if statistics.margin_shift > expected["margin_shift"] + _MAX_MARGIN_SHIFT:
        return "the image looks damaged: its background changes color between the top and the bottom"
    if min_color_fraction > 0.15 and statistics.color_fraction < 0.02:
        return "the image is grayscale, and the training scans are in color"
    if max_color_fraction < 0.01 and statistics.color_fraction > 0.25:
        return "the image is in color, and the training scans are grayscale"
    # Scanners show thin packaging as pale orange, which becomes pale blue if red and blue are exchanged.
    if expected["warm_fraction"] > 0.7 and statistics.warm_fraction < 0.15:
        return "the red and blue channels look swapped; an array must be in BGR order, as OpenCV gives it"
    return None


def is_too_dark(statistics: ImageStatistics, appearance: Mapping[str, Any]) -> bool:
    """Whether the image has about half the brightness of the described scans or less, as with one bit too few."""
    return statistics.white_level < 0.7 * appearance["white_level"]


def _is_inverted(statistics: ImageStatistics, appearance: Mapping[str, Any]) -> bool:
    """Whether the edges are dark, and the negative image has the expected background more nearly than the image."""
    expected_level = appearance["background_level"]
    return (
        expected_level > 255 - _DARK_LEVEL
        and statistics.border_level < min(_DARK_LEVEL, statistics.white_level - _FOREGROUND_CONTRAST)
        and statistics.inverted_background_level > max(0.85 * expected_level, statistics.background_level)
    )


def _sample_pixels(image: np.ndarray) -> np.ndarray:
    """Pixels at the centers of a grid of cells, which avoids the black line at the edge of some scans."""
    top, left = (length // (2 * count) for length, count in zip(image.shape, _SAMPLE_SIZE, strict=False))
    return cv2.resize(image[top:, left:], _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)


def _measure_sample(sample: np.ndarray, missing_fraction: float) -> tuple[ImageStatistics, int, np.ndarray]:
    """Returns the statistics, the number of foreground pixels and the background color."""
    blue, green, red = cv2.split(sample)
    brightest = np.maximum(np.maximum(blue, green), red)
    darkest = np.minimum(np.minimum(blue, green), red)
    chroma = brightest - darkest
    low_level, white_level = _get_percentiles(brightest, 10, 99)
    (background_level,) = _get_percentiles(darkest, 90)
    (border_level,) = _get_percentiles(np.concatenate([brightest[[0, -1]], brightest.T[[0, -1]]]), 50)
    background = sample.reshape(-1, 3)[(darkest == background_level).argmax()]
    foreground = _get_foreground_mask(sample, background).view(bool)
    foreground_count = int(np.count_nonzero(foreground))
    color_count = np.count_nonzero(foreground & (chroma > _MIN_CHROMA))
    black_count = np.count_nonzero(foreground & (brightest < _BLACK_LEVEL))
    statistics = ImageStatistics(
        is_blank=False,
        has_equal_rows=foreground_count >= _MIN_FOREGROUND_SAMPLES and bool((sample[1:] == sample[0]).all()),
        white_level=white_level,
        background_level=background_level,
        inverted_background_level=255 - low_level,
        border_level=border_level,
        color_fraction=float(color_count / max(foreground_count, 1)),
        black_fraction=float(black_count / max(foreground_count, 1)),
        warm_fraction=_measure_warm_fraction(red, blue),
        missing_fraction=missing_fraction,
        margin_shift=_measure_margin_shift(sample),
        chroma=int(chroma.max()),
    )
    return statistics, foreground_count, background


def _measure_warm_fraction(red: np.ndarray, blue: np.ndarray) -> float:
    is_tinted = (np.maximum(red, blue) > _PALE_LEVEL) & (cv2.absdiff(red, blue) > _MIN_TINT)
    tinted_count = np.count_nonzero(is_tinted)
    if tinted_count < _MIN_TINTED_SAMPLES:
        return 0.5
    return float(np.count_nonzero(is_tinted & (red > blue)) / tinted_count)


def _get_percentiles(values: np.ndarray, *percents: int) -> list[int]:
    cumulative_counts = np.bincount(values.ravel()).cumsum()
    return cumulative_counts.searchsorted([values.size * percent / 100 for percent in percents]).tolist()


def _get_foreground_mask(image: np.ndarray, background: np.ndarray) -> np.ndarray:
    """(H, W) uint8 values of 0 or 1."""
    lower, upper = ([int(level) + sign * _FOREGROUND_CONTRAST for level in background] for sign in (-1, 1))
    mask = cv2.inRange(image, tuple(lower), tuple(upper))  # type: ignore[arg-type]
    return np.add(mask, 1, out=mask)  # 255 wraps around to 0


def _crop_to_content(image: np.ndarray, sample: np.ndarray, background: np.ndarray) -> np.ndarray | None:
    """The bounding rectangle of the foreground, or None if that is only noise, hot pixels and dead lines."""
    kernel = np.ones((3, 3), np.uint8)
    # Adjacent foreground samples locate the content without a pass over the whole image.
    mask = _get_foreground_mask(sample, background)
    if min(image.shape[:2]) < 2 * _SAMPLE_SIZE[0] or not _erode_mask(mask, kernel[:2, :2]).any():
        mask = _erode_mask(_get_foreground_mask(image, background), kernel)
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return None
    row_step, column_step = image.shape[0] / mask.shape[0], image.shape[1] / mask.shape[1]
    rows = slice(int(y * row_step), round((y + height) * row_step))
    columns = slice(int(x * column_step), round((x + width) * column_step))
    return image[rows, columns]


def _erode_mask(mask: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return cv2.erode(mask, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))


def _measure_margin_shift(sample: np.ndarray) -> int:
    """JPEG codes each block's mean relative to the last, so damage that still decodes shifts every later color."""
    top, bottom = sample[0], sample[-1]
    shift = max(abs(first - last) for first, last in zip(top[-1].tolist(), bottom[-1].tolist(), strict=True))
    if not shift:
        return 0
    are_flat = all((row == row[-1]).all(1).mean() >= 0.4 for row in (top, bottom))
    is_wider_than_edge_line = (sample[:3, -1] == top[-1]).all() and (sample[-5:, -1] == bottom[-1]).all()
    return shift if are_flat and is_wider_than_edge_line else 0


def _measure_missing_fraction(sample: np.ndarray) -> float:
    """The fraction of rows that hold only a fill value, apart from margins and backgrounds of that value."""
    rows = sample.reshape(len(sample), -1)
    for value in _FILL_VALUES:
        if not (is_filled := rows[:, 0] == value).any():
            continue
        is_filled &= (rows == value).all(1)
        written = np.flatnonzero(~is_filled)
        if not len(written) or 4 * np.count_nonzero(rows[written][:, [0, -1]] == value) > 2 * len(written):
            continue
        top_count, bottom_count = int(written[0]), len(rows) - 1 - int(written[-1])
        if missing_count := int(is_filled.sum()) - min(top_count + bottom_count, 3 * min(top_count, bottom_count)):
            return missing_count / len(rows)
    return 0.0
