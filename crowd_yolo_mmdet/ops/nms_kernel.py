"""Greedy per-class NMS on the CPU, compiled by numba on first use and cached on disk.

NMS stops at `max_boxes`, so most candidates are never reached. They are therefore only distributed into buckets by
score, and a bucket is sorted when it is reached. Overlaps are computed in the boxes' precision, and again in float64 if
the result is within rounding error of the threshold or could overflow.
"""

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

_compile = njit(cache=True, nogil=True, error_model="numpy")
_u = np.uint64  # an unsigned index spares numba its check for a negative one, which would stop vectorization
_CHUNK = 2048
_LANES = 16
_BELOW, _UNCERTAIN, _ABOVE = np.int32(0), np.int32(1), np.int32(2)
_INT64 = np.iinfo(np.int64)
_LOWEST, _HIGHEST = _INT64.min, _INT64.max


@_compile
def _find_candidates(scores: np.ndarray, score_threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the rows whose score reaches `score_threshold`, in order; and how many there are."""
    count, classes = scores.shape
    flat = scores.ravel()
    rows = np.empty((classes, count + 17), np.uint32)  # a pitch that avoids cache conflicts
    sizes = np.zeros(classes, np.uint32)
    passing, offsets = np.empty(_CHUNK, np.uint8), np.empty(_CHUNK + 4, np.uint32)
    words, masks, firsts = passing.view(np.uint64), np.empty(_CHUNK // 64, np.uint64), np.empty(_CHUNK // 64, np.uint64)
    # Which scores pass is unpredictable, so these loops write regardless and advance by a comparison's result.
    for start in range(0, len(flat), _CHUNK):
        length = min(_CHUNK, len(flat) - start)
        for i in range(length):
            passing[i] = flat[_u(start + i)] >= score_threshold
        passing[length:] = 0
        blocks = hit_count = _u(0)
        for block in range(_CHUNK // 64):
            # The multiplication packs eight bytes of 0 or 1 into eight bits.
            hits = _u(0)
            for i in range(8):
                hits |= (words[_u(8 * block + i)] * _u(0x0102040810204080) >> _u(56)) << _u(8 * i)
            masks[blocks], firsts[blocks] = hits, 64 * block
            blocks += _u(hits != 0)
        for block in range(blocks):
            hits = masks[block]
            while hits:
                for _ in range(4):
                    offsets[hit_count] = firsts[block] + trailing_zeros(hits)
                    hit_count += _u(hits != 0)
                    hits &= hits - _u(1)
        for i in range(hit_count):
            row, label = divmod(_u(start) + offsets[i], _u(classes))
            rows[label, sizes[label]] = row
            sizes[label] += 1
    return rows, sizes


@_compile
def _bucket_sort(keys: np.ndarray, order: np.ndarray, ends: np.ndarray) -> int:
    """Fill `order` with the keys' indices bucket by bucket, highest first, and `ends` with where each bucket ends.

    `keys` come as the bits of float64 scores, and leave as integers in the same order. Returns the number of buckets.
    """
    low, high = _HIGHEST, _LOWEST
    for i in range(len(keys)):
        keys[i] ^= (keys[i] >> 63) & _HIGHEST
        low, high = min(low, keys[i]), max(high, keys[i])
    shift, span = _u(0), _u(high) - _u(low)
    while span >> shift > _u(len(keys)):
        shift += _u(1)
    buckets = int(span >> shift) + 1
    ends[: buckets + 1] = 0
    for key in keys:
        ends[((_u(high) - _u(key)) >> shift) + _u(1)] += 1
    for i in range(buckets):
        ends[i + 1] += ends[i]
    for i in range(len(keys)):
        bucket = (_u(high) - _u(keys[i])) >> shift
        order[ends[bucket]] = i
        ends[bucket] += 1
    return buckets


@_compile
def _sort_range(keys: np.ndarray, order: np.ndarray, start: int, stop: int) -> None:
    """Stably, highest key first."""
    if stop - start > 256:
        part = order[start:stop]
        part[:] = part[np.argsort(~keys[part], kind="mergesort")]
        return
    for i in range(start + 1, stop):
        index, position = order[_u(i)], i
        while position > start and keys[order[_u(position - 1)]] < keys[index]:
            order[_u(position)] = order[_u(position - 1)]
            position -= 1
        order[_u(position)] = index


@_compile
def _compute_intersection(
    x1: float, y1: float, x2: float, y2: float, left: float, top: float, right: float, bottom: float, zero: float
) -> float:
    # Conditionals become single instructions, where min and max would handle NaN.
    width = (right if right < x2 else x2) - (left if left > x1 else x1)
    height = (bottom if bottom < y2 else y2) - (top if top > y1 else y1)
    return (width if width > zero else zero) * (height if height > zero else zero)


@_compile
def _exceeds_iou_float64(box: np.ndarray, others: np.ndarray, iou_threshold: float) -> np.int32:
    x1, y1, x2, y2 = box.astype(np.float64)
    for left, top, right, bottom in others.astype(np.float64):
        intersection = _compute_intersection(x1, y1, x2, y2, left, top, right, bottom, 0.0)
        if intersection / ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - intersection) > iou_threshold:
            return _ABOVE
    return _BELOW


@_compile
def multiclass_nms(
    boxes: np.ndarray, scores: np.ndarray, max_boxes: int, score_threshold: float, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """(N, 4) boxes and (N, C) scores give the kept boxes, scores, labels and rows, class by class and best first."""
    rows, sizes = _find_candidates(scores, score_threshold)
    max_size, capacity = sizes.max(), np.minimum(sizes, max_boxes).sum()
    values, order, ends = np.empty(max_size), np.empty(max_size, np.uint32), np.empty(max_size + 2, np.uint32)
    keys = values.view(np.int64)
    kept_boxes, kept_scores = np.empty((capacity, 4), boxes.dtype), np.empty(capacity, scores.dtype)
    kept_labels, kept_rows = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    # The class's kept boxes. The overlap loop runs in whole vectors; an infinite area makes an unused slot harmless.
    kept_columns = np.zeros((5, max_boxes + _LANES), boxes.dtype)
    left, top, right, bottom, areas = (
        kept_columns[0],
        kept_columns[1],
        kept_columns[2],
        kept_columns[3],
        kept_columns[4],
    )
    zero, below, above = (
        boxes.dtype.type(0),
        boxes.dtype.type(iou_threshold - 1e-5),
        boxes.dtype.type(iou_threshold + 1e-5),
    )
    total = 0
    for label in range(len(sizes)):
        size = int(sizes[label])
        if not size:
            continue
        for i in range(size):
            values[i] = scores[rows[label, i], label] + 0.0  # -0.0 ties with 0.0
        buckets = _bucket_sort(keys[:size], order, ends)
        areas[:] = np.inf
        count = bucket = sorted_end = 0
        for position in range(size):
            if count == max_boxes:
                break
            if position == sorted_end:
                while ends[bucket] <= position + 32 and bucket < buckets - 1:
                    bucket += 1
                sorted_end = int(ends[bucket])
                _sort_range(keys, order, position, sorted_end)
            row = rows[label, order[position]]
            x1, y1, x2, y2 = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
            area, comparison = (x2 - x1) * (y2 - y1), _BELOW
            for i in range((count + _LANES - 1) & -_LANES):
                overlap = _compute_intersection(x1, y1, x2, y2, left[i], top[i], right[i], bottom[i], zero)
                overlap /= area + areas[i] - overlap
                comparison = np.int32(
                    comparison | (_BELOW if overlap < below else _ABOVE if overlap > above else _UNCERTAIN)
                )
            if comparison == _UNCERTAIN or area > 1e30:
                comparison = _exceeds_iou_float64(boxes[row], kept_boxes[total - count : total], iou_threshold)
            if comparison == _BELOW:
                left[count], top[count], right[count], bottom[count], areas[count] = x1, y1, x2, y2, area
                for side in range(4):
                    kept_boxes[total, side] = boxes[row, side]
                kept_scores[total], kept_labels[total], kept_rows[total] = scores[row, label], label, row
                count, total = count + 1, total + 1
    return kept_boxes[:total], kept_scores[:total], kept_labels[:total], kept_rows[:total]
