import itertools
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
from PIL import Image

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.appearance import measure_statistics, summarize_appearance


def test_paths_bytes_arrays_and_pil_images_give_the_same_detections(trained, detector, assert_same_detections):
    path = trained.images[0]
    image = cv2.imread(str(path))
    for source in (str(path), path.read_bytes(), image, Image.fromarray(image[..., ::-1])):
        assert_same_detections(detector(source), detector(path))
        assert detector(source).plot().shape == detector([source])[0].plot().shape == image.shape
    assert detector([]) == []


def test_every_runtime_and_mmdetection_agree(trained, exported, assert_same_detections, run_whole_graph, mmdet_scope):
    from mmdet.apis import inference_detector

    from crowd_yolo_mmdet.apis.configs import load_config
    from crowd_yolo_mmdet.checkpoint.file import Checkpoint

    path, options = trained.images[0], {"score_thr": 0.05, "half": False}
    expected = Detector(trained.model, runtime="torch", **options)(path)
    for runtime in ["onnxruntime", "openvino"] if find_spec("openvino") else ["onnxruntime"]:
        assert_same_detections(Detector(exported, runtime=runtime, **options)(path), expected)

    model, card = Checkpoint.read(trained.model).build(trained.model)
    model.cfg = load_config(str(trained.config))
    model.cfg.test_dataloader.dataset.pipeline[1].update(card.resize_rule()._asdict())
    upstream = inference_detector(model, str(path)).pred_instances
    graph_boxes, graph_scores, _ = run_whole_graph(exported, cv2.imread(str(path)), card.resize_rule())
    np.testing.assert_allclose(graph_scores, upstream.scores, atol=1e-4)
    for boxes in (upstream.bboxes, graph_boxes):
        np.testing.assert_allclose(boxes[: len(expected)], expected.boxes, atol=0.01)


@pytest.mark.parametrize("runtime", [None, "torch"])  # on a CPU, only torch takes batches
def test_batches_and_threads_do_not_change_detections(trained, detector, runtime, assert_same_detections):
    if runtime:
        detector = Detector(trained.model, runtime=runtime, score_thr=0.05, half=False)
    images = [cv2.imread(str(path)) for path in trained.images[:3]]
    images += [images[0].transpose(1, 0, 2), images[0][:-9], np.hstack([images[0]] * 6)] * 3
    expected = [detector(image) for image in images]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(detector, images))
    for actual, reference in zip(detector(images) + threaded, expected * 2, strict=True):
        assert_same_detections(actual, reference)


def test_class_thresholds_come_from_the_card_the_constructor_and_the_call(trained, detector, copy_export):
    path = max(trained.images, key=lambda path: len(set(detector(path).names)))
    everything = detector(path, score_thr=0.01)
    first, second, *_ = dict.fromkeys(everything.names)

    def select(default, thresholds):
        pairs = zip(everything.names, everything.scores.tolist(), strict=True)
        return [name for name, score in pairs if score >= thresholds.get(name, default)]

    model = copy_export(threshold=0.01, class_thresholds={first: 1.0})
    assert Detector(model)(path).names == select(0.01, {first: 1}) != everything.names
    custom = Detector(model, score_thr={second: 1.0})
    assert custom(path).names == select(0.01, {first: 1, second: 1})
    assert custom(path, score_thr={first: 0.01}).names == select(0.01, {second: 1})
    assert custom(path, score_thr={"*": 1, second: 0.01}).names == select(1, {second: 0.01})
    assert custom(path, score_thr=0.01).names == everything.names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_thr": {"spoon": 0.1}}, "'spoon'.*knife"),
        ({"score_thr": float("nan")}, "`score_thr`.*nan"),
        ({"score_thr": {"knife": 30}}, "`score_thr`.*30"),
        ({"scales": []}, "`scales`"),
        ({"scales": [9000]}, "`scales`.*9000"),
        ({"max_size": 0}, "`max_size`.*0"),
        ({"batch_size": 0}, "`batch_size`.*0"),
        ({"bit_depth": 17}, "`bit_depth`.*17"),
        ({"runtime": "tensorrt"}, "`runtime`.*tensorrt"),
        ({"runtime": "torch"}, "model.pth"),
    ],
)
def test_an_invalid_option_is_named(exported, options, message):
    with pytest.raises(InputError, match=message):
        Detector(exported, **options)


def test_several_scales_are_merged_by_nms(trained, exported, detector):
    path, scales = trained.images[0], [detector.card.scale + offset for offset in (-32, 32)]
    merged = Detector(exported, scales=scales, score_thr=0.05)(path)
    separate = [Detector(exported, scales=[scale], score_thr=0.05)(path) for scale in scales]
    assert merged.scores[0] == max(detections.scores[0] for detections in separate)
    assert 0 < len(merged) < sum(map(len, separate))


def test_a_stream_keeps_its_order_and_bounds_its_read_ahead(trained, detector, assert_same_detections):
    sources, counter = [*trained.images[:3], "missing.jpg"], itertools.count()
    endless = (source for source, _ in zip(itertools.cycle(sources), counter, strict=False))
    results = [result for _, result in itertools.islice(detector.stream(endless), 8)]
    assert next(counter) <= 8 + 2 * detector.concurrency + 1
    for source, result in zip(sources * 2, results, strict=True):
        if source == "missing.jpg":
            assert isinstance(result, InputError) and source in str(result)
        else:
            assert_same_detections(result, detector(source))


@pytest.mark.parametrize("kind", ["array", "view", "bytearray", "pil", "file"])
def test_a_stream_source_may_reuse_its_buffer(trained, detector, kind, tmp_path, assert_same_detections):
    size = cv2.imread(str(trained.images[0])).shape[1::-1]
    frames = [cv2.resize(cv2.imread(str(path)), size) for path in trained.images[:6]]

    def generate_frames():
        array, encoded, pil_image = np.empty_like(frames[0]), bytearray(), Image.new("RGB", size)
        file = tmp_path / "frame.png"
        for frame in frames:
            array[:], encoded[:] = frame, cv2.imencode(".png", frame)[1].tobytes()
            pil_image.paste(Image.fromarray(frame[..., ::-1]))
            file.write_bytes(encoded)
            yield {"array": array, "view": array[:], "bytearray": encoded, "pil": pil_image, "file": file}[kind]

    for frame, (image, detections) in zip(frames, list(detector.stream(generate_frames())), strict=True):
        np.testing.assert_array_equal(image, frame)
        assert_same_detections(detections, detector(frame))


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("failure", ["MemoryError", "NaN"])
def test_a_failure_affects_only_its_own_scan(trained, detector, monkeypatch, batch_size, failure):
    failing = cv2.imread(str(trained.images[0]))
    failing[:40, :40] = (1, 2, 3)
    predict = detector._backend.predict

    def predict_or_fail(images, *arguments):
        results = predict(images, *arguments)
        for image, (_, scores, *_) in zip(images, results, strict=True):
            if image[0, 0].tolist() == [1, 2, 3]:
                if failure == "MemoryError":
                    raise MemoryError
                scores[0] = np.nan
        return results

    monkeypatch.setattr(detector._backend, "predict", predict_or_fail)
    monkeypatch.setattr(detector._backend, "batch_size", batch_size)
    results = [result for _, result in detector.stream([trained.images[0], failing, trained.images[1]])]
    assert isinstance(results[1], InputError) and failure in str(results[1])
    assert results[0].verdict == results[2].verdict == "alarm"
    with pytest.raises(InputError, match=failure):
        detector(failing)


def test_a_scan_unlike_the_training_scans_is_refused(trained, copy_export):
    appearance = summarize_appearance([measure_statistics(cv2.imread(str(path))) for path in trained.images])
    detector = Detector(copy_export(appearance=appearance))
    assert len(detector(trained.images[0]))
    with pytest.raises(InputError, match="grayscale"):
        detector(cv2.imread(str(trained.images[0]), cv2.IMREAD_GRAYSCALE))


def test_nothing_is_compiled_after_warm_up(trained, exported, monkeypatch):
    detector = Detector(exported)
    detector.warm_up()
    monkeypatch.delattr("crowd_yolo_mmdet.inference.backends.graph.compile_onnxruntime")
    assert len(detector.detect(trained.images[0])) == len(detector.detect(trained.images[0], single_core=True)) > 0


@pytest.mark.parametrize("name", ["model.pth", "model.onnx"])
@pytest.mark.parametrize("content", [None, b"", b"not a model"])
def test_an_invalid_model_file_is_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        Detector(tmp_path / name)
