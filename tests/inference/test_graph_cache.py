import shutil
from dataclasses import replace

import pytest
import torch

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.inference import graph_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_cache, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def test_a_cached_model_is_not_traced_and_keeps_its_network(trained, tmp_path, monkeypatch, assert_same_detections):
    first = Detector(trained.model, device="cpu")
    monkeypatch.delattr("crowd_yolo_mmdet.export.trace.trace_network")
    copy = shutil.copy(trained.model, tmp_path / "copy.pth")
    second = Detector(copy, device="cpu")
    assert second.card == first.card and second.suppression == first.suppression
    assert_same_detections(second(trained.images[0]), first(trained.images[0]))

    copy.unlink()
    inputs = torch.rand(1, 3, 64, 64) * 255, torch.tensor([[64.0, 64, 1]])
    assert len(second.network(*inputs)) == 3
    torch.testing.assert_close(second.network(*inputs), first.network(*inputs))


def test_a_changed_model_is_traced_again(trained, tmp_path):
    checkpoint = Checkpoint.read(trained.model)
    for threshold in (0.25, 0.75):
        replace(checkpoint, card=replace(checkpoint.card, threshold=threshold)).write(tmp_path / "model.pth")
        assert Detector(tmp_path / "model.pth", device="cpu").score_thr == threshold


def test_a_damaged_entry_is_not_read(exported, cache_directory):
    graph_cache.write_cached_graph("key", exported.read_bytes())
    assert graph_cache.read_cached_graph("key") is not None
    (entry,) = cache_directory.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    assert graph_cache.read_cached_graph("key") is None


def test_the_cache_is_bounded_and_optional(cache_directory):
    cache_directory.write_text("not a directory")
    graph_cache.write_cached_graph("key", b"graph")
    assert graph_cache.read_cached_graph("key") is None
    cache_directory.unlink()
    for index in range(graph_cache.MAX_ENTRIES + 3):
        graph_cache.write_cached_graph(f"key{index}", b"graph")
    assert len(list(cache_directory.iterdir())) == graph_cache.MAX_ENTRIES
