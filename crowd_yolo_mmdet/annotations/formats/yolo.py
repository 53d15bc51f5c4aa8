"""YOLO text: one file for each image, one line for each object, in fractions of the image's size.

A line is `class x y width height`, or `class x y x y x y ...` for a segment or an oriented box. One more column is
the Crowd flag.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import yaml

from .. import classes, fields
from ..classes import ClassList
from ..diagnostics import AnnotationError
from ..discovery.filesystem import read_lines, read_text
from ..discovery.layout import UNSPLIT, is_class_list
from ..geometry import cxcywh_to_xyxy, polygon_to_xyxy, rotate_box
from ..raw import RawDataset, RawImageRecord, RawInstance, check_box_count
from .output import OutputDataset, OutputFiles, OutputImage, encode_lines, format_number, get_subset_name

NAME = "YOLO"

_LINE = re.compile(r"\d[\d.eE+]*(\s+-?[\d.][\d.eE+-]*){4}(\s|$)")
_MAX_COORDINATE = 2  # exclusive; a box may cross the image's edge, but pixels and percentages are far larger
_DECIMALS = 10  # enough to restore integer pixel coordinates exactly
_POSE_MESSAGE = "the columns after the box are keypoints; these are pose labels, so export the data set for detection"

load_document = read_text


@dataclass(slots=True)
class _Row:
    file: Path
    instance: RawInstance
    last_column: str | None  # present if the line has one more column than its coordinates need


def matches_line(line: str) -> bool:
    return bool(_LINE.match(line))


def read_files(dataset: RawDataset, pairs: Mapping[Path, Path | None], yaml_classes: ClassList | None) -> None:
    """Read each label file in `pairs`. The meaning of extra columns follows from all files together."""
    directories = dict.fromkeys(file.parent for file in pairs)
    class_lists = {directory: _find_class_list(dataset, directory, yaml_classes) for directory in directories}
    rows = []
    for file, image in pairs.items():
        file_rows = _read_rows(dataset, file, class_lists[file.parent])
        rows += file_rows
        if image:
            instances = [row.instance for row in file_rows]
            dataset.records.append(RawImageRecord(file, image, instances=instances, is_normalized=True))
        else:
            dataset.add_error(file, "", "its image is missing, and YOLO labels do not give an image's size")
    if yaml_classes is None and _are_keypoints(rows):  # the YAML of a pose data set has `kpt_shape`
        for row in rows:
            dataset.add_error(row.file, row.instance.location, _POSE_MESSAGE)
    else:
        _interpret_last_column(dataset, [row for row in rows if row.last_column is not None])
    if None in class_lists.values():
        path = dataset.source.path
        dataset.add_notice(path, "", "no data.yaml or classes.txt names the classes, so their numbers are their names")
        indices = [int(row.instance.name) for row in rows if class_lists[row.file.parent] is None]
        dataset.declared_classes[path] = {str(index): index for index in range(max(indices, default=-1) + 1)}


def _find_class_list(dataset: RawDataset, directory: Path, yaml_classes: ClassList | None) -> ClassList | None:
    if yaml_classes is None:
        return classes.find_class_list(dataset, directory)
    names = yaml_classes.names
    for file in filter(is_class_list, dataset.source.list_ancestor_files(directory)):
        with suppress(AnnotationError):
            listed = enumerate(line for _, line in read_lines(file))
            if any(name in names.values() and names.get(index) != name for index, name in listed):
                message = f"it numbers the classes differently from {yaml_classes.file}; remove the wrong one"
                dataset.add_error(file, "", message)
    return yaml_classes


def _split_columns(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _read_rows(dataset: RawDataset, file: Path, class_list: ClassList | None) -> list[_Row]:
    rows = []
    with dataset.catch_errors(file):
        lines = read_lines(file)
        check_box_count(len(lines))
        for number, line in lines:
            try:
                if columns := _split_columns(line):
                    rows.append(_parse_row(file, number, columns, class_list))
            except AnnotationError as error:
                dataset.add_error(file, f"line {number}", str(error))
    return rows


def _parse_row(file: Path, number: int, columns: list[str], class_list: ClassList | None) -> _Row:
    if len(columns) < 5:
        raise AnnotationError(
            f"expected `class x y width height` separated by spaces, but found {len(columns)} of the 5"
        )
    if len(columns) > 5 and len(columns) % 3 == 2:
        visibilities = set(fields.parse_coordinates(columns[7::3]))
        if 2 in visibilities and visibilities <= {0, 1, 2}:
            raise AnnotationError(_POSE_MESSAGE)
    last_column = None if len(columns) % 2 else columns.pop()
    values = fields.parse_coordinates(columns[1:])
    if (largest := max(map(abs, values))) >= _MAX_COORDINATE:
        raise AnnotationError(f"a coordinate is {largest:g}, but YOLO's are fractions of the image's size, from 0 to 1")
    polygon = values if len(values) > 4 else None
    box = polygon_to_xyxy(polygon) if polygon else cxcywh_to_xyxy(*values)
    name = _get_class_name(columns[0], class_list)
    return _Row(file, RawInstance(number - 1, f"line {number}", name, box, polygon=polygon), last_column)


def _get_class_name(column: str, class_list: ClassList | None) -> str:
    index = fields.parse_non_negative_int(column, "the class index")
    if index >= classes.MAX_CLASSES:
        raise AnnotationError(f"the class index {index} is over the limit of {classes.MAX_CLASSES:,} classes")
    if class_list is None or not class_list.names:  # an unreadable list has its own error
        return str(index)
    names = class_list.names
    if index not in names:
        raise AnnotationError(f"there is no class {index} in {class_list.file}, which has {min(names)} to {max(names)}")
    if names[index] in classes.RESERVED_NAMES:
        raise AnnotationError(f"class {index} in {class_list.file} is {names[index]!r}, which is not an object class")
    return names[index]


def _are_keypoints(rows: list[_Row]) -> bool:
    """Whether the polygons are really boxes followed by keypoints, as `x y` or as `x y visibility`.

    That needs one column count on all lines and every keypoint inside its box. Small polygons can satisfy this too,
    but their second vertex lies near the others, whereas `width height`, read as a point, is mostly outside the box.
    """
    lines = [[*(row.instance.polygon or ()), *(() if row.last_column is None else (0,))] for row in rows]
    if len({len(line) for line in lines}) != 1 or len(lines[0]) < 6:
        return False
    values = np.array(lines)
    centers, sizes = values[:, None, :2], values[:, None, 2:4]
    is_box_in_image = (abs(centers - 0.5) + sizes / 2 <= 0.51).all()
    is_size_outside_box = (abs(sizes - centers) > sizes / 2).any(2)
    if not is_box_in_image or is_size_outside_box.mean() <= 0.5:
        return False
    if values.shape[1] == 8 and np.allclose(values[:, :2] + values[:, 4:6], values[:, 2:4] + values[:, 6:], atol=0.01):
        return False  # oriented boxes
    for stride in (2, 3):
        if (values.shape[1] - 4) % stride == 0:
            keypoints = values[:, 4:].reshape(len(values), -1, stride)[..., :2]
            is_inside = (abs(keypoints - centers) <= sizes * 0.55).all(2)
            if (is_inside | (keypoints == 0).all(2)).mean() >= 0.95:  # unlabelled keypoints are (0, 0)
                return True
    return False


def _interpret_last_column(dataset: RawDataset, rows: list[_Row]) -> None:
    """Read the column as Crowd flags, unless it holds CVAT's track ids: distinct integers within each file."""
    columns = [str(row.last_column) for row in rows]
    is_unique_per_file = len({(row.file, row.last_column) for row in rows}) == len(rows)
    if len(set(columns)) > 2 and is_unique_per_file and all(map(str.isdecimal, columns)):
        dataset.add_notice(dataset.source.path, "", "the last column holds track ids, not Crowd flags, and is ignored")
        return
    for row in rows:
        with dataset.catch_errors(row.file, row.instance.location):
            value = fields.parse_number(row.last_column, "the last column")
            if value not in (0, 1):
                hint = "a confidence, and these are predictions, not labels" if 0 < value < 1 else "a track id"
                raise AnnotationError(
                    f"the last column is {row.last_column}, not a Crowd flag of 0 or 1; it may be {hint}"
                )
            row.instance.crowd = bool(value)


def get_image_directory(split: str, has_splits: bool) -> PurePosixPath:
    return PurePosixPath(get_subset_name(split) if has_splits else "", "images")


def write_files(dataset: OutputDataset) -> OutputFiles:
    """Yield `images`, `labels` and `classes.txt` for each split, as Label Studio takes them, and a `data.yaml`."""
    class_list = encode_lines(dataset.classes)
    has_splits = list(dataset.splits) != [UNSPLIT]
    directories = {split: get_image_directory(split, has_splits) for split in dataset.splits}
    config: dict = {get_subset_name(split): str(path) for split, path in directories.items()} if has_splits else {}
    config["names"] = dict(enumerate(dataset.classes))
    yield "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode()
    for split, images in dataset.splits.items():
        root = directories[split].parent
        yield root / "classes.txt", class_list
        yield root / "labels/classes.txt", class_list  # labelImg looks beside the label files
        for image in images:
            flags = image.crowd_flags if dataset.yolo_crowd_column else None
            yield root / f"labels/{image.path.stem}.txt", encode_document(_build_document(image, dataset), flags)
    if not has_splits:
        # CVAT's Ultralytics importer needs split directories. Its Darknet importer does not: it finds each label file
        # by replacing the extension of a listed path.
        yield "obj.data", encode_lines([f"classes = {len(dataset.classes)}", "names = classes.txt", "train = obj.list"])
        yield "obj.list", encode_lines([f"labels/{image.path.name}" for image in dataset.splits[UNSPLIT]])


def _build_document(image: OutputImage, dataset: OutputDataset) -> str:
    size = np.array([image.scan.width, image.scan.height])
    lines = []
    for label, box, _, polygon in image.iterate_instances():
        if dataset.yolo_segments:
            points = _fit_polygon_to_box(polygon, box)
        else:
            points = np.array([(box[:2] + box[2:]) / 2, box[2:] - box[:2]])
        lines.append(" ".join([str(label), *(format_number(value, _DECIMALS) for value in (points / size).ravel())]))
    return "".join(f"{line}\n" for line in lines)


def _fit_polygon_to_box(polygon: np.ndarray | None, box: np.ndarray) -> np.ndarray:
    """A segment's box is its bounds, so scale the polygon to the labelled box. Without one, return the corners."""
    if polygon is None or not np.ptp(polygon, axis=0).all():
        return np.reshape(rotate_box(tuple(box), 0), (4, 2))
    return box[:2] + (polygon - polygon.min(0)) / np.ptp(polygon, axis=0) * (box[2:] - box[:2])


def encode_document(document: str, crowd_flags: Mapping[int, bool] | None) -> bytes:
    """Append or replace the Crowd column, unless `crowd_flags` is None. Digits, comments and line ends are kept."""
    lines = document.splitlines(keepends=True)
    for index, line in enumerate(lines):
        if crowd_flags is not None and (columns := _split_columns(line)):
            geometry = columns if len(columns) % 2 else columns[:-1]
            ending = line[len(line.partition("#")[0].rstrip()) :]
            lines[index] = " ".join([*geometry, str(int(crowd_flags.get(index, False)))]) + ending
    return "".join(lines).encode()
