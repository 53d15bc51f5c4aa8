"""Fits the resize rule, the crop size and the anchors to the sizes of a data set's objects."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from scipy.cluster.vq import kmeans2

from ..checkpoint.metadata import ResizeRule
from ..ops.im_info import STRIDE, compute_im_scale
from ..records import AnnotatedImage

_SIGNIFICANT_VARIANCE_RATIO = 0.9
_SMALL_OBJECT_QUANTILE = 0.1
_LARGE_OBJECT_QUANTILE = 0.9
_MAX_UPSCALING = 1.5  # interpolation adds no detail
_MIN_FACTOR_QUANTILE = 0.02  # so that a few oversized training images do not set the lower bound
_MAX_EDGE_LENGTH = 8192
_MIN_CROP_SIZE = 128


def _get_factors(images: Sequence[AnnotatedImage], rule: ResizeRule) -> np.ndarray:
    return np.array([compute_im_scale(image.height, image.width, *rule) for image in images])


def _get_labels(images: Sequence[AnnotatedImage]) -> np.ndarray:
    return np.concatenate([image.labels[~image.ignored] for image in images])


def _get_log_sizes(images: Sequence[AnnotatedImage], rule: ResizeRule) -> np.ndarray:
    """(M, 2) logarithms of the objects' widths and heights, after the resize."""
    sizes = [
        (image.boxes[:, 2:] - image.boxes[:, :2])[~image.ignored] * factor
        for image, factor in zip(images, _get_factors(images, rule), strict=True)
    ]
    return np.log(np.concatenate(sizes).clip(min=2))


def _compute_size_variance(images: Sequence[AnnotatedImage], rule: ResizeRule) -> float:
    """The variance of the objects' log diagonals within their classes."""
    labels, diagonals = _get_labels(images), np.logaddexp(*(2 * _get_log_sizes(images, rule).T))
    means = np.bincount(labels, diagonals) / np.bincount(labels).clip(min=1)
    return float(np.mean((diagonals - means[labels]) ** 2))


def _compute_balanced_quantile(images: Sequence[AnnotatedImage], values: np.ndarray, quantile: float) -> float:
    """A quantile of one value per object. Classes count by the square root of their frequency."""
    labels = _get_labels(images)
    return float(np.quantile(values, quantile, weights=np.bincount(labels)[labels] ** -0.5, method="inverted_cdf"))


def fit_max_factor(images: Sequence[AnnotatedImage], scale: int, max_size: int) -> float | None:
    """The upper bound on the resize factor that minimizes the size variance within classes, or None if none helps.

    A scanner has a fixed resolution and crops each scan to its parcel, so resizing all scans to one size enlarges the
    objects in small parcels. Where scans differ in resolution instead, Caffe's rule is right.
    """
    unbounded = ResizeRule(scale, max_size, None)
    bounds = np.quantile(_get_factors(images, unbounded), [0.25, 0.5, 0.75]).tolist()
    variance, bound = min((_compute_size_variance(images, unbounded._replace(max_factor=x)), x) for x in bounds)
    return bound if variance < _SIGNIFICANT_VARIANCE_RATIO * _compute_size_variance(images, unbounded) else None


def fit_min_factor(images: Sequence[AnnotatedImage], rule: ResizeRule) -> float:
    """The smallest resize factor that a model is trained at under `rule`."""
    return float(np.quantile(_get_factors(images, rule), _MIN_FACTOR_QUANTILE, method="lower"))


def fit_resize_rule(images: Sequence[AnnotatedImage], object_size: float, image_size: float = 0) -> ResizeRule:
    """The rule under which all but the smallest tenth of the objects measure `object_size` pixels or more.

    Large objects have fine details too, so the median image also keeps at least `image_size` squared pixels.

    It is one constant factor, as suits one scanner, unless resizing every image to the same size makes the objects of
    a class clearly more uniform.
    """
    longest_edge = max(max(image.height, image.width) for image in images)
    constant = ResizeRule(longest_edge, longest_edge, 1.0, 1.0)
    variable = ResizeRule(longest_edge, longest_edge, fit_max_factor(images, longest_edge, longest_edge))
    variances = _compute_size_variance(images, variable), _compute_size_variance(images, constant)
    rule = variable if variances[0] < _SIGNIFICANT_VARIANCE_RATIO * variances[1] else constant
    log_size = _compute_balanced_quantile(images, _get_log_sizes(images, rule).mean(1), _SMALL_OBJECT_QUANTILE)
    factors = _get_factors(images, rule)
    median_size = np.median(factors * np.sqrt([image.height * image.width for image in images]))
    ratio = float(
        min(max(object_size / math.exp(log_size), image_size / median_size), _MAX_UPSCALING / np.median(factors))
    )
    edge_length = min(math.ceil(longest_edge * ratio), _MAX_EDGE_LENGTH)
    if rule is constant:
        return ResizeRule(edge_length, edge_length, ratio, ratio)
    rule = ResizeRule(edge_length, edge_length, rule.max_factor and rule.max_factor * ratio)
    return rule._replace(max_factor=float(_get_factors(images, rule).max()), min_factor=fit_min_factor(images, rule))


def fit_crop_size(images: Sequence[AnnotatedImage], rule: ResizeRule, context: float) -> int:
    """A training crop's edge length: `context` times the long edge of a large object, after the resize."""
    log_length = _compute_balanced_quantile(images, _get_log_sizes(images, rule).max(1), _LARGE_OBJECT_QUANTILE)
    return max(STRIDE * round(context * math.exp(log_length) / STRIDE), _MIN_CROP_SIZE)


def fit_anchors(
    images: Sequence[AnnotatedImage], rule: ResizeRule, level_count: int, anchors_per_level: int
) -> list[list[list[float]]]:
    """Cluster the resized boxes' log sizes into (width, height) pairs for each level, the largest level first.

    Each box counts both upright and transposed, since an object on a belt has no preferred orientation.
    """
    points = _get_log_sizes(images, rule)
    points = np.concatenate([points, points[:, ::-1]])
    count = level_count * anchors_per_level
    centers = points[np.argsort(points.sum(1))][((np.arange(count) + 0.5) / count * len(points)).astype(int)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster keeps its center
        centers = kmeans2(points, centers, iter=30, minit="matrix")[0]
    ordered = np.exp(centers[np.argsort(centers.sum(1))]).round(1)
    return ordered.reshape(level_count, anchors_per_level, 2)[::-1].tolist()
