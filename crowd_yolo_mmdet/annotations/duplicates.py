"""Finding images that are in several splits: as one file, as identical copies, or as re-encoded or resized copies."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from ..cpu_count import get_cpu_count
from ..errors import InputError
from ..io.images import read_image
from ..records import AnnotatedImage

_THUMBNAIL_SIZE = 16
_MAX_THUMBNAIL_RMS = 3.0  # gray levels
_MIN_THUMBNAIL_CONTRAST = 2.0  # standard deviation; nearly blank images all resemble each other
_COMPARISON_SIZE = 128
_MAX_LOCAL_DIFFERENCE = 20  # gray levels; re-encoding stays below this, and one added object exceeds it
_ROWS_PER_CHUNK = 256
_MAX_THREADS = 8


def find_cross_split_duplicates(
    splits: Mapping[str, Sequence[AnnotatedImage]], unreadable: Collection[Path], bit_depth: int
) -> list[dict[str, str]]:
    """Return, for each image that is in several splits, its file in each of them."""
    if len(splits) < 2:
        return []
    readable = {split: [scan for scan in scans if scan.path not in unreadable] for split, scans in splits.items()}
    group_keys = _hash_equally_sized_files(readable)
    merged_keys: dict[object, object] = {}

    def find_group(path: Path) -> object:
        key = group_keys.get(path, path)
        while key in merged_keys:
            key = merged_keys[key]
        return key

    for first, second in _find_similar_pairs(readable, bit_depth):
        if find_group(first) != find_group(second):
            merged_keys[find_group(second)] = find_group(first)
    groups: dict[object, dict[str, str]] = defaultdict(dict)
    for split, scans in splits.items():
        for scan in scans:
            groups[find_group(scan.path)].setdefault(split, str(scan.path))
    return [files for files in groups.values() if len(files) > 1]


def _hash_equally_sized_files(splits: Mapping[str, Sequence[AnnotatedImage]]) -> dict[Path, object]:
    sizes = {scan.path: scan.path.stat().st_size for scans in splits.values() for scan in scans}
    split_counts = Counter(size for scans in splits.values() for size in {sizes[scan.path] for scan in scans})
    return {path: hashlib.sha256(path.read_bytes()).digest() for path, size in sizes.items() if split_counts[size] > 1}


def _find_similar_pairs(splits: Mapping[str, Sequence[AnnotatedImage]], bit_depth: int) -> Iterator[tuple[Path, Path]]:
    """Find each image's nearest neighbor in another split by thumbnail, then compare the two at a higher resolution."""
    scans = {scan.path: scan for split_scans in splits.values() for scan in split_scans}
    with ThreadPoolExecutor(min(_MAX_THREADS, get_cpu_count())) as pool:
        load_thumbnail = partial(_load_gray, size=_THUMBNAIL_SIZE, bit_depth=bit_depth)
        thumbnails = dict(zip(scans, pool.map(load_thumbnail, scans, buffersize=64), strict=True))
    paths_by_split = [
        [scan.path for scan in split_scans if thumbnails[scan.path].std() >= _MIN_THUMBNAIL_CONTRAST]
        for split_scans in splits.values()
    ]
    for queries, references in combinations(sorted(filter(None, paths_by_split), key=len), 2):
        vectors = np.stack([thumbnails[path].ravel() for path in references]).astype(np.float32)
        squared_norms = np.square(vectors).sum(1)
        for start in range(0, len(queries), _ROWS_PER_CHUNK):
            chunk = queries[start : start + _ROWS_PER_CHUNK]
            query_vectors = np.stack([thumbnails[path].ravel() for path in chunk]).astype(np.float32)
            nearest = (squared_norms - 2 * query_vectors @ vectors.T).argmin(1)
            distances = np.sqrt(np.square(query_vectors - vectors[nearest]).mean(1))
            for row in np.flatnonzero(distances <= _MAX_THUMBNAIL_RMS):
                query, reference = chunk[row], references[nearest[row]]
                if query != reference and _are_same_image(scans[query], scans[reference], bit_depth):
                    yield query, reference


def _are_same_image(first: AnnotatedImage, second: AnnotatedImage, bit_depth: int) -> bool:
    size = min(_COMPARISON_SIZE, max(min(first.width, first.height, second.width, second.height) // 2, 1))
    images = [_load_gray(scan.path, size, bit_depth, reduced=False) for scan in (first, second)]
    return bool(cv2.absdiff(*images).max() <= _MAX_LOCAL_DIFFERENCE)


def _load_gray(path: Path, size: int, bit_depth: int, reduced: bool = True) -> np.ndarray:
    """Return a (size, size) uint8 image; blank if the file is unreadable. `reduced` decodes a JPEG at a lower scale."""
    try:
        with Image.open(path) as image:
            draft = image.draft("L", (4 * size, 4 * size)) if reduced and image.mode != "CMYK" else None
            if draft:
                # The draft's box excludes the padding of partial JPEG blocks.
                thumbnail = image.resize((size, size), Image.Resampling.BILINEAR, draft[1])
                return np.asarray(ImageOps.exif_transpose(thumbnail))
        gray = Image.fromarray(cv2.cvtColor(read_image(path, bit_depth), cv2.COLOR_BGR2GRAY))
    except OSError, InputError:
        return np.zeros((size, size), np.uint8)
    return np.asarray(gray.resize((size, size), Image.Resampling.BILINEAR))
