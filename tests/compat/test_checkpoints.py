import argparse
import functools
import os
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer, MessageHub
from mmengine.model import initialize
from mmengine.runner import checkpoint as mmengine_checkpoint
from mmengine.runner.checkpoint import _load_checkpoint

from crowd_yolo_mmdet.compat.checkpoints import load
from crowd_yolo_mmdet.errors import InputError

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Call:
    """Calls a function when it is unpickled."""

    def __init__(self, function, *args):
        self.function = function
        self.args = args

    def __reduce__(self):
        return self.function, self.args


def save(content, path, zipped=True):
    path.parent.mkdir(exist_ok=True)
    torch.save(content, path, _use_new_zipfile_serialization=zipped)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The address of a loopback server of `tmp_path`. Every model zoo holds one name, `tiny`, for its weights.pth."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for zoo in ("get_torchvision_models", "get_external_models", "get_mmcls_models"):
        monkeypatch.setattr(mmengine_checkpoint, zoo, lambda: {"tiny": f"{url}/weights.pth"})
    yield url
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("numpy_core", [b"numpy._core", b"numpy.core"])
def test_mmengines_checkpoints_load_and_the_allow_list_is_restored(tmp_path, numpy_core):
    hub = MessageHub("logs")
    hub.update_scalar("loss", 1.5)
    path = tmp_path / "epoch_1.pth"
    torch.save({"message_hub": hub.state_dict(), "best": np.float64(2)}, tmp_path / "saved.pth")
    with ZipFile(tmp_path / "saved.pth") as saved, ZipFile(path, "w") as renamed:
        for name in saved.namelist():
            renamed.writestr(name, saved.read(name).replace(b"numpy._core", numpy_core))
    loaded = _load_checkpoint(str(path))
    assert (loaded["message_hub"]["log_scalars"]["loss"].current(), loaded["best"]) == (1.5, 2)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)


def test_the_legacy_format_keeps_dtypes_strides_and_shared_storage(tmp_path):
    table = torch.randn(4, 6)
    tensors = {str(dtype): (table * 9).to(dtype) for dtype in (torch.half, torch.double, torch.long, torch.bool)}
    tensors |= {"table": table, "view": table.T[1:, ::2], "empty": torch.zeros(0, 3), "scalar": torch.tensor(7)}
    tensors |= {f"layer{index}": torch.nn.Parameter(torch.randn(2)) for index in range(100)}  # long memo indices
    save(tensors, tmp_path / "old.pth", zipped=False)
    loaded = load(tmp_path / "old.pth")
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, check_stride=True)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["table"].untyped_storage().data_ptr()


@both_formats
def test_the_settings_stored_beside_published_weights_load(tmp_path, zipped):
    meta = {"args": argparse.Namespace(lr=0.1), "cfg": ConfigDict(depth=50), "config": "print('executed on resume')"}
    save({"meta": meta, "best": np.float32(0.5)}, tmp_path / "weights.pth", zipped)
    expected_meta = {"args": argparse.Namespace(lr=0.1), "cfg": {"depth": 50}}
    assert load(tmp_path / "weights.pth") == {"meta": expected_meta, "best": 0.5}


@both_formats
def test_a_truncated_checkpoint_is_refused(tmp_path, zipped):
    path = tmp_path / "weights.pth"
    save({"weight": torch.ones(100)}, path, zipped)
    content = path.read_bytes()
    for length in (0, 20, 200, len(content) - 4):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="damaged"):
            load(path)


@both_formats
def test_a_checkpoint_file_cannot_run_code(tmp_path, zipped):
    for call in (Call(os.mkdir, str(tmp_path / "ran")), Call(getattr, HistoryBuffer, "__init__")):
        save({"state_dict": call}, tmp_path / "bad.pth", zipped)
        with pytest.raises(InputError, match="could run code"):
            load(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@both_formats
@pytest.mark.parametrize("scheme", ["http", "torchvision", "modelzoo", "open-mmlab", "mmcls"])
def test_weights_named_by_url_load_and_cannot_run_code(scheme, zipped, server_url, tmp_path):
    source = f"{server_url}/weights.pth" if scheme == "http" else f"{scheme}://tiny"
    layer = torch.nn.Linear(1, 1, bias=False)
    init_cfg = {"type": "Pretrained", "checkpoint": source}
    save({"state_dict": Call(os.mkdir, str(tmp_path / "ran"))}, tmp_path / "weights.pth", zipped)
    for route in (load, _load_checkpoint, lambda _: initialize(layer, init_cfg)):
        with pytest.raises(InputError, match=r"weights\.pth: .*could run code"):
            route(source)
    assert not (tmp_path / "ran").exists()

    key = "backbone.weight" if scheme == "mmcls" else "weight"
    save({"state_dict": {key: torch.tensor([[3.0]])}}, tmp_path / "weights.pth", zipped)
    initialize(layer, init_cfg)  # the refused download was not cached
    assert layer.weight.item() == 3


def test_downloads_are_cached_by_url(server_url, tmp_path):
    for name in ("first", "second"):
        save({"name": name}, tmp_path / name / "model.pth")
        assert load(f"{server_url}/{name}/model.pth") == {"name": name}
    (tmp_path / "first/model.pth").unlink()
    assert load(f"{server_url}/first/model.pth") == {"name": "first"}


def test_a_failed_download_says_where_to_put_the_file(server_url, tmp_path):
    cached = tmp_path / "cache/hub/checkpoints/absent.pth"
    with pytest.raises(InputError, match=f"could not download .*404.*{cached}"):
        load(f"{server_url}/absent.pth")
    save({"offline": True}, cached)
    assert load(f"{server_url}/absent.pth") == {"offline": True}
    with pytest.raises(InputError, match="no weights of this name"):
        load("torchvision://absent")
