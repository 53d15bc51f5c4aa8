import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.visualization.drawing import draw_detections
from crowd_yolo_mmdet.visualization.writer import PictureWriter


def create_blank(height=300, width=400, level=255):
    return np.full((height, width, 3), level, np.uint8)


def get_drawn_mask(picture):
    return (picture != 255).any(2)


def test_a_box_is_drawn_at_its_coordinates_on_a_copy(factory):
    image = create_blank()
    picture = draw_detections(image, factory.make_detections((100, 120, 300, 200, 0, 0.9)))
    rows, columns = np.nonzero(get_drawn_mask(picture)[120:])
    assert (columns.min(), columns.max(), rows.max() + 120) == (100, 300, 200)
    assert picture[200, 200].tolist() == [0x2F, 0x1F, 0xD1]
    assert get_drawn_mask(picture)[:120].any() and not get_drawn_mask(picture)[130:190, 110:290].any()
    assert (
        not get_drawn_mask(image).any() and not get_drawn_mask(draw_detections(image, factory.make_detections())).any()
    )


def test_crowded_boxes_alone_are_dashed(factory):
    detections = factory.make_detections(
        (20, 50, 120, 250, 0, 0.9), (30, 60, 110, 240, 1, 0.8), (250, 50, 350, 250, 0, 0.7)
    )
    is_drawn = get_drawn_mask(draw_detections(create_blank(), detections))[100:200]
    assert 0.5 < is_drawn[:, 20].mean() < 0.8 and 0.5 < is_drawn[:, 30].mean() < 0.8 and is_drawn[:, 250].all()


def test_chinese_characters_have_glyphs_of_their_own(factory):
    characters = "铁壳打火机黑钉刀具电容池剪鐵\U0010fffd"  # the last is in no font
    pictures = {
        draw_detections(create_blank(), factory.make_detections((50, 50, 90, 90, 0, 0.5), classes=[c])).tobytes()
        for c in characters
    }
    assert len(pictures) == len(characters)


def test_captions_grow_with_the_image(factory):
    def measure_caption_height(scale):
        detections = factory.make_detections((*np.array([100, 100, 300, 200]) * scale, 0, 0.9))
        return (
            get_drawn_mask(draw_detections(create_blank(300 * scale, 400 * scale), detections))[: 100 * scale]
            .any(1)
            .sum()
        )

    assert measure_caption_height(1) >= 14 and measure_caption_height(8) >= 80


def test_captions_of_equal_boxes_do_not_hide_each_other(factory):
    is_drawn = get_drawn_mask(
        draw_detections(
            create_blank(), factory.make_detections((100, 100, 300, 200, 0, 0.9), (100, 100, 300, 200, 1, 0.8))
        )
    )
    assert is_drawn[90:100, 101].all() and is_drawn[201:210, 101].all()


@pytest.mark.parametrize("shape", [(1, 1), (8, 500), (112, 133)])
@pytest.mark.parametrize("box", [(-50, -50, 1e9, 1e9), (900, 900, 950, 950), (0, 0, 0, 0)])
def test_any_box_is_visible_on_any_image(factory, shape, box):
    picture = draw_detections(
        create_blank(*shape), factory.make_detections((*box, 0, 0.5), classes=["a long name\n" * 9])
    )
    assert picture.shape == (*shape, 3) and get_drawn_mask(picture).any()


def test_equal_names_get_separate_pictures_which_the_next_run_replaces(factory, tmp_path):
    sources = ["day/a.png", "night/a.png", "night/a.bmp", "other/night/a.png", "a_2.png"]
    for run in (0, 100):
        writer = PictureWriter(tmp_path / "out")
        paths = [
            writer.add(source, create_blank(level=run + 20 * n), factory.make_detections())
            for n, source in enumerate(sources)
        ]
        assert [cv2.imread(str(path))[0, 0, 0] for path in paths] == [run + 20 * n for n in range(5)]
        assert sorted(paths) == sorted((tmp_path / "out").iterdir())
    assert [path.name for path in paths[:3]] == ["a.jpg", "night_a.jpg", "a_2.jpg"]


def test_inputs_are_never_overwritten(factory, tmp_path):
    cv2.imwrite(str(tmp_path / "a.jpg"), create_blank())
    earlier_picture = PictureWriter(tmp_path).add("b.png", create_blank(), factory.make_detections())
    (tmp_path / "link.jpg").symlink_to(earlier_picture)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    writer = PictureWriter(tmp_path)
    for source in ("elsewhere/a.jpg", tmp_path / "a.jpg", "link.png"):
        writer.add(source, create_blank(level=0), factory.make_detections())
    assert {path: path.read_bytes() for path in before} == before
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.parametrize("shape", [(500, 8000), (8000, 500), (3000, 4000)])
def test_captions_on_a_strip_or_frame_stay_as_small_as_on_one_scan(factory, shape):
    is_drawn = get_drawn_mask(
        draw_detections(create_blank(*shape), factory.make_detections((100, 100, 170, 150, 0, 0.9)))
    )
    assert 14 <= is_drawn[:100].any(1).sum() <= 22
    assert not is_drawn[104:146, 104:166].any()


def test_a_strip_beyond_the_jpeg_limit_is_saved(factory, tmp_path):
    path = PictureWriter(tmp_path).add("a" * 250 + ".png", create_blank(32, 70_000), factory.make_detections())
    assert cv2.imread(str(path)).shape[1] == 65_500


def test_an_oriented_box_is_drawn_at_its_angle(factory):
    detections = factory.make_detections((100, 50, 300, 250, 0, 0.9))
    detections.oriented_boxes = np.float32([[200, 150, 200, 14.1, 45]])
    is_drawn = get_drawn_mask(detections.plot(create_blank()))
    assert is_drawn[200, 240] and is_drawn[200, 260] and not is_drawn[200, 250] and not is_drawn[200, 110:230].any()


def test_plot_loads_the_image_only_when_asked(factory):
    detections = factory.make_detections((100, 50, 300, 250, 0, 0.9))
    with pytest.raises(InputError, match="`image`"):
        detections.plot()
    detections.image_loader = create_blank
    assert np.array_equal(detections[:1].plot(), draw_detections(create_blank(), detections))
