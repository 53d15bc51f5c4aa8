import base64
import io
import re
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from fontTools.ttLib import TTFont

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.evaluation.report import write_report
from crowd_yolo_mmdet.evaluation.scoring import evaluate

BOX = (10, 10, 60, 60)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(" ".join(data.split()))

    def count_images(self, kind):
        return sum(source.startswith(f"data:image/{kind}") for source in self.sources)


@pytest.fixture
def image(tmp_path):
    cv2.imwrite(str(tmp_path / "scan.png"), np.full((150, 200, 3), 230, np.uint8))
    return tmp_path / "scan.png"


def test_a_comparison_is_self_contained_and_shows_names_as_text(factory, image, tmp_path):
    classes = ("<script>", "$x_$", "_剪刀")
    scans = [
        factory.make_image((*BOX, 0), (*BOX, 1), (100, 100, 120, 120, 2), path=image),
        factory.make_image(path=image),
    ]
    ours = evaluate(
        scans,
        [factory.make_detections((*BOX, 0, 0.9), (*BOX, 1, 0.8), classes=classes), factory.make_detections()],
        classes,
    )
    other = evaluate(
        scans, [factory.make_detections((*BOX, 0, score), classes=classes) for score in (0.9, 0.5)], classes
    )

    path = write_report(tmp_path / "report", ours, other=other, names=("<em>ours", "theirs"))

    page = Page(path)
    assert list(path.parent.iterdir()) == [tmp_path / "report" / "index.html"]
    assert not page.tags & {"script", "em", "link"}
    assert (page.count_images("svg"), page.count_images("webp"), len(page.sources)) == (4, 3, 7)
    assert "for <em>ours.|<script>|$x_$|_剪刀|" in page.text  # a plot's legend
    assert "<script>|1|1|1|$x_$|1|1|0|_剪刀|1|0|0|All|3|2|1|Recall|66.7%|33.3%" in page.text
    # The other model's false positive is dropped, because this model has none.
    assert "Clean parcels that alarm|0.0|%|n = 1|theirs:|0.0" in page.text
    assert "1 of 3 missed" in page.texts


def test_misses_are_at_the_deployed_threshold_and_false_alarms_have_classes_and_scores(factory, image, tmp_path):
    scans = [factory.make_image((*BOX, 0), (*BOX, 1), path=image), factory.make_image(path=image)]
    detections = [
        factory.make_detections((*BOX, 0, 0.9), (*BOX, 1, 0.4)),
        factory.make_detections((*BOX, 1, 0.625), (*BOX, 2, 0.3)),
    ]
    page = Page(write_report(tmp_path, evaluate(scans, detections, factory.classes, threshold=0.5)))
    assert "Objects missed as deployed|50.0|" in page.text and "Objects missed at 1 FPPI|0.0|" in page.text
    assert "|knife|1|100.0|100.0|0.500|0.0|剪刀|1|50.0|50.0|0.500|100.0|" in page.text
    assert page.texts[-2:] == ["scan.png", "Clean scan: 剪刀 0.62"]
    assert page.count_images("webp") == 2


def test_the_page_embeds_the_glyphs_of_cjk_class_names(factory, image, tmp_path):
    page = write_report(
        tmp_path, evaluate([factory.make_image(path=image)], [factory.make_detections()], factory.classes)
    ).read_text("utf-8")
    font = base64.b64decode(re.search(r"data:font/otf;base64,([^)]+)", page)[1])
    assert set(TTFont(io.BytesIO(font)).getBestCmap()) == set(map(ord, "剪刀")) and len(font) < 20_000


def test_a_large_split_gives_a_bounded_page(factory, image, tmp_path):
    classes = [f"class {label}" for label in range(60)]
    scans = [factory.make_image((*BOX, index % 60), path=image) for index in range(600)]
    path = write_report(tmp_path, evaluate(scans, [factory.make_detections()] * 600, classes))
    page = Page(path)
    assert page.count_images("webp") == 12 and path.stat().st_size < 400_000
    assert "|class 22|10|37 other classes|370|" in page.text


def test_a_missing_image_is_named_instead_of_its_picture(factory, tmp_path):
    scan = factory.make_image((*BOX, 0), path=tmp_path / "missing.png")
    page = Page(
        write_report(tmp_path, evaluate([scan], [factory.make_detections()], factory.classes, false_per_image=0))
    )
    assert any(text.startswith("No picture") and "missing.png" in text for text in page.texts)


def test_a_split_of_clean_parcels_has_a_report(factory, image, tmp_path):
    evaluation = evaluate([factory.make_image(path=image)], [factory.make_detections((*BOX, 0, 0.5))], factory.classes)
    page = Page(write_report(tmp_path, evaluation, other=evaluation))
    assert "|AP|not measured|" in page.text and "Clean parcels that alarm|100.0" in page.text


def test_models_on_different_scans_are_not_compared(factory, tmp_path):
    first, second = (
        evaluate([factory.make_image(path=name)], [factory.make_detections()], factory.classes) for name in "ab"
    )
    with pytest.raises(InputError, match="same scans"):
        write_report(tmp_path, first, other=second)
