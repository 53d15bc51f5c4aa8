"""Trains one config of each box-detector family that MMDetection ships for two steps with `--data`, and validates it.

    python tools/check_upstream_configs.py                      # every family
    python tools/check_upstream_configs.py rtmdet yolox detr    # some families
    python tools/check_upstream_configs.py dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py    # a particular config

A family is a directory of MMDetection's `configs`. Only the cost of a config is changed: image sizes, batch size,
proposal counts and repeats. Pretrained weights are left out, so nothing is downloaded, and the updates are made smaller
to suit random ones. The exit status is 1 if a run crashes, or if fewer than 90% of the runs succeed.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import Config

from crowd_yolo_mmdet.apis.configs import LOADERS, get_upstream_config_directory, iter_dicts, load_config
from crowd_yolo_mmdet.apis.upstream import disable_pretrained_weights, inline_teacher_config
from crowd_yolo_mmdet.cli import main as run_command
from crowd_yolo_mmdet.errors import InputError

REQUIRED_FRACTION = 0.9
TIMEOUT_SECONDS = 900
# The directories that hold no box detector for still images.
EXCLUDED = {
    "config fragments": ("_base_", "common"),
    "video": ("bytetrack", "deepsort", "mask2former_vis", "masktrack_rcnn", "ocsort", "qdtrack", "sort", "strongsort"),
    "re-identification": ("reid",),
    "segmentation without a box head": ("mask2former", "maskformer", "solo", "solov2"),
    "panoptic segmentation": ("panoptic_fpn",),
}
# Where the cheapest config by `select_config` would not exercise what the family is about, or is not a detector.
SELECTED = {
    "cascade_rpn": "cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco.py",
    "centernet": "centernet_r18-dcnv2_8xb16-crop512-140e_coco.py",
    "dcn": "faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "dcnv2": "faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "detectors": "detectors_cascade-rcnn_r50_1x_coco.py",
    "dsdl": "voc07.py",
    "fpg": "retinanet_r50_fpg-chn128_crop640_50e_coco.py",
    "gcnet": "mask-rcnn_r50-gcb-r16-c3-c5_fpn_1x_coco.py",
    "guided_anchoring": "ga-retinanet_r50_fpn_1x_coco.py",
    "lad": "lad_r50-paa-r101_fpn_2xb8_coco_1x.py",
    "libra_rcnn": "libra-faster-rcnn_r50_fpn_1x_coco.py",
    "misc": "d2_retinanet_r50-caffe_fpn_ms-90k_coco.py",
    "nas_fpn": "retinanet_r50_nasfpn_crop640-50e_coco.py",
    "pisa": "faster-rcnn_r50_fpn_pisa_1x_coco.py",
    "simple_copy_paste": "mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_32xb2-ssj-scp-90k_coco.py",
}
CLASSES = ("knife", "lighter", "scissors")
IMAGE_SIZE = 128
SIZE_KEYS = ("scale", "scales", "img_scale", "crop_size", "size", "random_size_range")
MAX_PROPOSALS = 16
COUNT_KEYS = ("num", "max_per_img", "num_proposals", "num_queries", "num_dn_queries")
# A run imports these lazily. They are imported once, before the forks.
PRELOADED_MODULES = ("crowd_yolo_mmdet.apis.train", "matplotlib.pyplot", "torch._dynamo")


def list_families() -> list[str]:
    excluded = {name for names in EXCLUDED.values() for name in names}
    return sorted({path.parent.name for path in get_upstream_config_directory().glob("*/*.py")} - excluded)


def select_config(family: str) -> Path:
    """Return the family's cheapest config: without masks if possible, and with the smallest backbone."""
    directory = get_upstream_config_directory() / family
    if family in SELECTED:
        return directory / SELECTED[family]

    def get_cost(path: Path) -> tuple:
        is_small = re.search(r"r18|tiny|mobilenet|b0|400MF|w18", path.name)
        is_large = re.search(r"101|x50|ssd\d|swin-?[sbl]|convnext-s", path.name)
        has_masks = re.search(r"mask|-ins|htc", path.name)
        return bool(has_masks), not is_small, bool(is_large), len(path.name), path.name

    return min((path for path in directory.glob("*.py") if "tta" not in path.name), key=get_cost)


def write_dataset(directory: Path) -> None:
    """Write 4 training and 2 validation images in COCO format. The last image of each split has no objects."""
    random = np.random.default_rng(0)
    for split, image_count in {"train": 4, "val": 2}.items():
        (directory / split).mkdir(parents=True)
        images, annotations = [], []
        for index in range(image_count):
            image = np.full((112, 128, 3), 255, np.uint8)
            image[6:-6, 6:-6] = random.integers(170, 230, (100, 116, 3))
            for label in range(len(CLASSES) if index < image_count - 1 else 0):
                box = [*random.integers(10, 50, 2).tolist(), *random.integers(30, 55, 2).tolist()]
                cv2.rectangle(image, box, (160, 60 * label, 40), cv2.FILLED)
                annotations.append({"id": len(annotations) + 1, "image_id": index, "category_id": label, "bbox": box})
            cv2.imwrite(directory / split / f"{split}{index}.png", image)
            images.append({"id": index, "file_name": f"{split}{index}.png", "width": 128, "height": 112})
        categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / split / "_annotations.coco.json").write_text(json.dumps(content), encoding="utf-8")


def limit_sizes(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(limit_sizes(each, limit) for each in value)
    return min(value, limit) if isinstance(value, int) else value


def write_cheap_config(source: Path, destination: Path) -> None:
    cfg = load_config(source)
    inline_teacher_config(cfg.model)
    disable_pretrained_weights(cfg.model)
    cfg.load_from = None
    cfg.merge_from_dict({"default_hooks.checkpoint": None})  # model.pth is written anyway
    if cfg.get("optim_wrapper"):
        cfg.optim_wrapper.optimizer.lr /= 1000
        cfg.optim_wrapper.clip_grad = {"max_norm": 1}
    loaders = [cfg[key] for key in LOADERS if cfg.get(key)]
    for config in iter_dicts([loaders, cfg.get("custom_hooks"), cfg.model.get("data_preprocessor")]):
        config.update({key: limit_sizes(config[key], IMAGE_SIZE) for key in SIZE_KEYS if key in config})
        if "border" in config and "img_scale" in config:  # RandomAffine crops a mosaic back to one image
            config["border"] = (-IMAGE_SIZE // 2, -IMAGE_SIZE // 2)
        if "times" in config:
            config["times"] = 1
        if "source_ratio" in config:  # SoftTeacher's labelled and unlabelled images per batch
            config.update(batch_size=2, source_ratio=[1, 1])
    for config in iter_dicts(cfg.model):
        config.update({key: limit_sizes(config[key], MAX_PROPOSALS) for key in COUNT_KEYS if key in config})
    for loader in loaders:
        loader.update(batch_size=1, num_workers=0, persistent_workers=False)
    cfg.train_dataloader.batch_size = 2
    Config(cfg.to_dict(), format_python_code=False).dump(destination)


def refuse_download(url: str, *_args: Any, **_kwargs: Any) -> None:
    raise RuntimeError(f"the check must download nothing, but the config asks for {url}")


def train(source: Path, data: Path, directory: Path) -> None:
    """Run `crowd-yolo train` in this process, with its output in `directory`, and exit with its status."""
    with (directory / "output.txt").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    torch.hub.download_url_to_file = refuse_download
    config = directory / "config.py"
    try:
        write_cheap_config(source, config)
    except InputError:
        config = source  # the command reports the same error
    sys.exit(run_command(["train", str(config), "--data", str(data), "--epochs=1", f"--work-dir={directory / 'run'}"]))


def check_config(source: Path, data: Path) -> tuple[str, str]:
    """Return "ok", "refused" or "crashed", and the error if there is one."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # A fork shares the imports, and leaves none of MMEngine's global state behind.
        process = multiprocessing.get_context("fork").Process(target=train, args=(source, data, directory))
        process.start()
        process.join(TIMEOUT_SECONDS)
        process.kill()
        process.join()
        output = (directory / "output.txt").read_text(encoding="utf-8").strip()
        log = "".join(path.read_text(encoding="utf-8") for path in directory.glob("run/**/*.log"))
        if process.exitcode == 0 and (directory / "run/model.pth").is_file() and re.search(r"\(val\).*(AP|AR)", log):
            return "ok", ""
        refusal = re.search(r"^error: (?:\S+\.py: )?(.*(?:needs|supports only).*)", output, re.MULTILINE)
        if refusal:
            return "refused", refusal[1]
        return "crashed", "\n".join([f"exit status {process.exitcode}", *output.splitlines()[-12:]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="FAMILY", help="a family, or FAMILY/CONFIG.py; all by default")
    names = parser.parse_args().names or list_families()
    if unknown := [name for name in names if not (get_upstream_config_directory() / name).exists()]:
        parser.error(f"not in {get_upstream_config_directory()}: {', '.join(unknown)}")
    for module in PRELOADED_MODULES:
        import_module(module)
    gc.freeze()  # MMEngine collects garbage after loading a data set, which would copy every page in each fork
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as data:
        write_dataset(Path(data))
        for name in names:
            source = get_upstream_config_directory() / name if name.endswith(".py") else select_config(name)
            outcome, error = check_config(source, Path(data))
            outcomes[outcome] += 1
            print(f"{outcome:8}{source.parent.name}/{source.name}  {error}".rstrip(), flush=True)
    gc.unfreeze()  # otherwise native modules report leaks at exit
    fraction = outcomes["ok"] / len(names)
    print(f"{outcomes['ok']} of {len(names)} ran ({fraction:.1%}), ", end="")
    print(f"{outcomes['refused']} were refused with the cause, and {outcomes['crashed']} crashed.")
    return int(outcomes["crashed"] > 0 or fraction < REQUIRED_FRACTION)


if __name__ == "__main__":
    sys.exit(main())
