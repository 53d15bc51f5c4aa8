"""What the names of directories and files mean: which split they hold, and whether they hold images or labels."""

import os
import re
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

SPLITS = ("train", "val", "test")
UNSPLIT = "unsplit"
SPLIT_ORDER = (*SPLITS, UNSPLIT)
TRAINVAL = "trainval"  # the union of train and val; `assignment` resolves it
DEFAULT_SUBSET = "default"  # CVAT's name for unsplit images
LABEL_SUFFIXES = (".json", ".xml", ".txt")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "训练", "训练集"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "minival", "验证", "验证集"), "val"),
    **dict.fromkeys(("test", "testing", "测试", "测试集"), "test"),
    TRAINVAL: TRAINVAL,
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
_LABEL_WORDS = {
    *("label", "labels", "labeltxt", "annotation", "annotations", "ann", "anns", "annfiles"),
    *("xml", "xmls", "json", "jsons", "txt"),
}
_CONTENT_WORDS = _IMAGE_WORDS | _LABEL_WORDS
_FILLER_WORDS = _CONTENT_WORDS | {"obj", "data", "set", "split", "autosplit", "list", "v"}
_CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "label_list.txt", "_darknet.labels")
_RUN_DIRECTORIES = {("runs", task) for task in ("detect", "segment", "obb", "pose", "train", "val")}


@lru_cache(maxsize=4096)
def _split_words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"train[-_+ ]val", TRAINVAL, name.lower())))


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `valid`, `val2017` or `obj_train_data` means. `test_rig` means none."""
    words = [word for word in _split_words(name) if word not in _FILLER_WORDS]
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def parse_subset_name(name: str) -> str | None:
    """`parse_split_name` for a list's stem or a YAML key, which can also name the unsplit images."""
    return UNSPLIT if name.lower() == DEFAULT_SUBSET else parse_split_name(name)


def find_split_word(name: str) -> str | None:
    """Return the first split that a name such as `instances_val2017` mentions."""
    return next((_SPLIT_WORDS[word] for word in _split_words(name) if word in _SPLIT_WORDS), None)


@lru_cache(maxsize=4096)
def get_directory_split(directory: Path, root: Path) -> str | None:
    """Return the split for which the innermost directory from `root` down to `directory` is named."""
    parts = directory.parts[len(root.parts) - 1 :] if directory.is_relative_to(root) else directory.parts[-2:]
    return next(filter(None, map(parse_split_name, reversed(parts))), None)


def is_content_directory(name: str) -> bool:
    """Whether a name such as `JPEGImages` or `train_annotation` only says what kind of files a directory holds."""
    words = set(_split_words(name))
    return bool(words & _CONTENT_WORDS) and all(word in _FILLER_WORDS or word in _SPLIT_WORDS for word in words)


def is_image_directory(name: str) -> bool:
    return is_content_directory(name) and not _IMAGE_WORDS.isdisjoint(_split_words(name))


def is_generic_directory(name: str) -> bool:
    """Whether any data set could have a directory of this name."""
    return is_content_directory(name) or parse_split_name(name) is not None


def is_mask_directory(name: str) -> bool:
    return name.lower() in ("masks", "segmentationclass", "segmentationobject")


def is_run_output(directory: Path) -> bool:
    """Whether `directory` is in the `runs` tree of Ultralytics, which holds predictions in the layout of labels."""
    return not _RUN_DIRECTORIES.isdisjoint(pairwise(directory.parts))


def is_class_list(file: Path) -> bool:
    name = file.name.lower()
    return name in _CLASS_LIST_NAMES or name.endswith(".names")


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def get_dataset_root(directory: Path) -> Path:
    """Return the directory that holds both images and labels, if `directory` is like `Annotations` or `labels/val`."""
    is_split_of_content = parse_split_name(directory.name) and is_content_directory(directory.parent.name)
    content = directory.parent if is_split_of_content else directory
    return content.parent if is_content_directory(content.name) else directory


@lru_cache(maxsize=4096)
def get_pairing_key(directory: Path) -> tuple[str, ...]:
    """Return the path without `images` and `labels`, which is equal for an image's directory and its label's."""
    parts = (find_split_word(part) if is_content_directory(part) else part for part in directory.parts)
    return tuple(part for part in parts if part)


def find_label_directories(image_directory: Path) -> list[Path]:
    """Return where text labels can be, apart from beside the images.

    That is the path with its last `images` replaced by `labels`, as in Ultralytics; or if that does not exist, by
    equivalents such as `labelTxt`.
    """
    for ancestor in (image_directory, *image_directory.parents):
        if is_image_directory(ancestor.name):
            relative_path = image_directory.relative_to(ancestor)
            standard = ancestor.with_name("labels") / relative_path
            if standard.is_dir():
                return [standard]
            siblings = sorted(sibling / relative_path for sibling in ancestor.parent.glob("*/"))
            key = get_pairing_key(image_directory)
            return [sibling for sibling in siblings if sibling != image_directory and get_pairing_key(sibling) == key]
    return []


def split_path(written: str) -> list[str]:
    """Return the components of a path that any operating system wrote."""
    return [part for part in re.split(r"[\\/]+", written.strip()) if part not in ("", ".")]


def join_path(directory: Path, written: str | Path) -> Path:
    """Return an absolute path without `..`. Links are not resolved: a linked image belongs where its link is."""
    return Path(os.path.abspath(directory / str(written).replace("\\", "/")))  # noqa: PTH100
