"""One small scan, labelled in every format, and the layouts in which tools save it."""

import io
import json

from PIL import Image

WIDTH, HEIGHT = 200, 100
CLASSES = ("knife", "scissors")
OBJECTS = [("knife", 10, 10, 60, 50), ("scissors", 20, 20, 50, 45), ("knife", 120, 30, 180, 90)]
EXPECTED = [(*OBJECTS[0], True), (*OBJECTS[1], True), (*OBJECTS[2], False)]
YAML = "names: [knife, scissors]\n"
NAMES = "knife\nscissors\n"


def encode_image(width=WIDTH, height=HEIGHT, shade=200, image_format="PNG", **options):
    stream = io.BytesIO()
    Image.new("RGB", (width, height), (255, 250, shade)).save(stream, image_format, **options)
    return stream.getvalue()


IMAGE = encode_image()


def write_files(directory, files):
    for name, content in files.items():
        text = json.dumps(content, indent=1) if isinstance(content, dict | list) else content
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return directory


def list_instances(scan, classes):
    rows = zip(scan.labels.tolist(), scan.boxes.round(3).tolist(), scan.crowd.tolist(), strict=True)
    return [(classes[label], *box, crowd) for label, box, crowd in rows]


def make_coco(*images, objects=OBJECTS, classes=CLASSES, first_id=1, **fields):
    """`fields` go into the first annotation."""
    images = images or ["a.png"]
    annotations = [
        {"image_id": image, "category_id": classes.index(name) + first_id, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for image in range(first_id, first_id + len(images))
        for name, x1, y1, x2, y2 in objects
    ]
    return {
        "images": [{"id": i, "file_name": n, "width": WIDTH, "height": HEIGHT} for i, n in enumerate(images, first_id)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes, first_id)],
        "annotations": [{"id": i, **each, **(fields if i == 0 else {})} for i, each in enumerate(annotations)],
    }


def make_voc(image="a.png", objects=OBJECTS, first="", size=(WIDTH, HEIGHT)):
    """`first` goes into the first object."""
    objects = "".join(
        f"\t<object>\n\t\t<name>{name}</name>{'' if index else first}\n\t\t<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n\t</object>\n"
        for index, (name, x1, y1, x2, y2) in enumerate(objects)
    )
    size_element = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n\t<filename>{image}</filename>\n\t{size_element}\n{objects}</annotation>\n"


def make_yolo(objects=OBJECTS, first="", classes=CLASSES):
    """`first` goes at the end of the first line."""
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} {(x2 - x1) / WIDTH} "
        f"{(y2 - y1) / HEIGHT}{'' if index else first}\n"
        for index, (name, x1, y1, x2, y2) in enumerate(objects)
    )


def make_labelme(image="a.png", objects=OBJECTS, **fields):
    """`fields` go into the first shape."""
    shapes = [{"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, *box in objects]
    shapes = [{**shape, **(fields if index == 0 else {})} for index, shape in enumerate(shapes)]
    return {"version": "5.7.0", "shapes": shapes, "imagePath": image, "imageWidth": WIDTH, "imageHeight": HEIGHT}


def make_flat_dataset(format_name, objects=OBJECTS):
    """The files of a flat directory. The label file comes first."""
    return {
        "COCO": lambda: {"a.json": make_coco(objects=objects)},
        "VOC": lambda: {"a.xml": make_voc(objects=objects)},
        "YOLO": lambda: {"a.txt": make_yolo(objects), "classes.txt": NAMES},
        "LabelMe": lambda: {"a.json": make_labelme(objects=objects)},
    }[format_name]() | {"a.png": IMAGE}


def make_pair(images, labels, label=None, suffix="txt", name="a"):
    return {f"{images}/{name}.png": IMAGE, f"{labels}/{name}.{suffix}": label or make_yolo()}


FORMATS = ["COCO", "VOC", "YOLO", "LabelMe"]
BY_SPLIT = {**make_pair("train/images", "train/labels"), **make_pair("valid/images", "valid/labels")}
BY_SPLIT_IMAGES = {"train": "train/images/a.png", "val": "valid/images/a.png"}
BY_KIND = {**make_pair("images/train", "labels/train"), **make_pair("images/val", "labels/val")}
BY_KIND_IMAGES = {"train": "images/train/a.png", "val": "images/val/a.png"}
COCO_2017 = {
    "annotations/instances_train2017.json": make_coco(),
    "annotations/instances_val2017.json": make_coco(classes=CLASSES[::-1]),
    "train2017/a.png": IMAGE,
    "val2017/a.png": IMAGE,
}
VOC_2007 = {
    **make_pair("VOC2007/JPEGImages", "VOC2007/Annotations", make_voc(), "xml"),
    **make_pair("VOC2007/JPEGImages", "VOC2007/Annotations", make_voc("b 1.png"), "xml", "b 1"),
    "VOC2007/SegmentationClass/a.png": IMAGE,
    "VOC2007/ImageSets/Main/train.txt": "\ufeffa\r\n\r\n",
    "VOC2007/ImageSets/Main/val.txt": "b 1",
    "VOC2007/ImageSets/Main/trainval.txt": "a\nb 1\n",
    "VOC2007/ImageSets/Main/test.txt": "",
    "VOC2007/ImageSets/Main/knife_train.txt": "a 1\n",
}
VOC_2007_IMAGES = {"train": "VOC2007/JPEGImages/a.png", "val": "VOC2007/JPEGImages/b 1.png"}
ROBOFLOW_YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n" + YAML
ROBOFLOW_COCO = make_coco(first_id=1) | {
    "categories": [
        {"id": 0, "name": "knife", "supercategory": "none"},
        *({"id": index, "name": name, "supercategory": "knife"} for index, name in enumerate(CLASSES, 1)),
    ]
}

# Each case: its files, the path to read, and the one image of each split.
LAYOUTS = {
    "coco 2017": (COCO_2017, "", {"train": "train2017/a.png", "val": "val2017/a.png"}),
    "coco file": (COCO_2017, "annotations/instances_val2017.json", {"val": "val2017/a.png"}),
    "coco annotations": (COCO_2017, "annotations", {"train": "train2017/a.png", "val": "val2017/a.png"}),
    "coco roboflow": (
        {"valid/_annotations.coco.json": ROBOFLOW_COCO, "valid/a.png": IMAGE, "README.roboflow.txt": "Exported"},
        "",
        {"val": "valid/a.png"},
    ),
    "coco cvat": (
        {"annotations/instances_default.json": make_coco("day 1/a.png"), "images/default/day 1/a.png": IMAGE},
        "",
        {"unsplit": "images/default/day 1/a.png"},
    ),
    **{
        f"coco label studio {written}": (
            {"result.json": make_coco(written, first_id=0), "images/包裹 1.png": IMAGE},
            "",
            {"unsplit": "images/包裹 1.png"},
        )
        for written in (
            "images\\包裹 1.png",
            "..\\..\\media\\upload\\4\\包裹 1.png",
            "/data/%E5%8C%85%E8%A3%B9%201.png",
        )
    },
    "coco splits of one directory": (
        {"train.json": make_coco(), "val.json": make_coco("b.png"), "train/a.png": IMAGE, "train/b.png": IMAGE},
        "",
        {"train": "train/a.png", "val": "train/b.png"},
    ),
    "coco whole beside its splits": (
        {"all.json": make_coco("a.png", "b.png"), "train.json": make_coco(), "val.json": make_coco("b.png")}
        | {"a.png": IMAGE, "b.png": IMAGE},
        "",
        {"train": "a.png", "val": "b.png"},
    ),
    "voc 2007": (VOC_2007, "", VOC_2007_IMAGES),
    "voc annotations": (VOC_2007, "VOC2007/Annotations", VOC_2007_IMAGES),
    "voc file": (VOC_2007, "VOC2007/Annotations/a.xml", {"unsplit": "VOC2007/JPEGImages/a.png"}),
    "voc trainval and test": (
        {**make_pair("images", "xml", make_voc(), "xml"), **make_pair("images", "xml", make_voc("b.png"), "xml", "b")}
        | {"ImageSets/Main/trainval.txt": "a.png", "ImageSets/Main/test.txt": "D:\\scans\\b.png"},
        "",
        {"train": "images/a.png", "test": "images/b.png"},
    ),
    "voc roboflow": (
        {**make_pair("train", "train", make_voc(), "xml"), **make_pair("valid", "valid", make_voc(), "xml")},
        "",
        {"train": "train/a.png", "val": "valid/a.png"},
    ),
    "voc renamed": ({"新 1.XML": make_voc("D:\\old\\a.jpg"), "新 1.PNG": IMAGE}, "", {"unsplit": "新 1.PNG"}),
    "voc dotted name": ({"a.b.xml": make_voc("a.b"), "a.b.png": IMAGE, "._a.b.xml": "\0"}, "", {"unsplit": "a.b.png"}),
    "voc without a size": ({"a.xml": make_voc(size=(0, 0)), "a.png": IMAGE}, "", {"unsplit": "a.png"}),
    "labelme": (
        {"drawn/a.json": make_labelme("..\\scans\\a.png"), "scans/a.png": IMAGE},
        "drawn",
        {"unsplit": "scans/a.png"},
    ),
    "yolo roboflow": ({**BY_SPLIT, "data.yaml": ROBOFLOW_YAML}, "", BY_SPLIT_IMAGES),
    "yolo yaml": ({**BY_SPLIT, "data.yaml": ROBOFLOW_YAML}, "data.yaml", BY_SPLIT_IMAGES),
    "yolo split": ({**BY_SPLIT, "data.yaml": ROBOFLOW_YAML}, "valid", {"val": "valid/images/a.png"}),
    "yolo windows yaml": (
        {**BY_SPLIT, "xray.YML": "train: D:\\数据\\train\\images\r\nval: D:\\数据\\valid\\images\r\n" + YAML},
        "",
        BY_SPLIT_IMAGES,
    ),
    "yolo ultralytics": (
        BY_KIND
        | {"data.yaml": "path: /x\ntrain: [images/train]\nval: images/val\ntest:\nnames: {1: scissors, 0: knife}"},
        "",
        BY_KIND_IMAGES,
    ),
    "yolo yaml elsewhere": (
        {**BY_KIND, "cfg/xray.yaml": "path: ..\ntrain: images/train\nval: images/val\n" + YAML},
        "cfg/xray.yaml",
        BY_KIND_IMAGES,
    ),
    "yolo images of a split": ({**BY_KIND, "data.yaml": YAML}, "images/val", {"val": "images/val/a.png"}),
    "yolo labels of a split": ({**BY_KIND, "data.yaml": YAML}, "labels/val", {"val": "images/val/a.png"}),
    "yolo cvat ultralytics": (
        {**BY_KIND, "data.yaml": "path: .\nTrain: Train.txt\nValidation: Validation.txt\n" + YAML}
        | {"Train.txt": "data/images/train/a.png\n", "Validation.txt": "data/images/val/a.png\n"},
        "",
        BY_KIND_IMAGES,
    ),
    "yolo darknet": (
        {**make_pair("obj", "obj"), **make_pair("obj", "obj", name="b"), "obj.names": NAMES}
        | {"train.txt": "data/obj/a.png\n", "valid.txt": "C:\\darknet\\obj\\b.png\n"},
        "",
        {"train": "obj/a.png", "val": "obj/b.png"},
    ),
    "yolo label studio": (
        {**make_pair("images", "labels"), "classes.txt": NAMES, "notes.json": {"categories": [], "info": {}}},
        "",
        {"unsplit": "images/a.png"},
    ),
    "yolo labelimg": ({**make_pair("scans", "saved"), "saved/classes.txt": NAMES}, "", {"unsplit": "scans/a.png"}),
    "yolo lists in two orders": (
        {**BY_SPLIT, "valid/labels/a.txt": make_yolo(classes=CLASSES[::-1])}
        | {"train/labels/classes.txt": NAMES, "valid/labels/classes.txt": "scissors\nknife"},
        "",
        BY_SPLIT_IMAGES,
    ),
    "yolo upper case": ({"A.TXT": make_yolo(), "A.PNG": IMAGE, "Classes.TXT": NAMES}, "A.TXT", {"unsplit": "A.PNG"}),
}
