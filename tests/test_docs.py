import re
import shutil
from pathlib import Path

import pytest

from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.records import Detections

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: examples
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", sorted(EXAMPLES))
def test_a_pages_python_examples_run_in_order(page, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained.model, "model.pth")
    shutil.copy(trained.images[0], "scan.jpg")
    shutil.copytree(trained.data, "my_scans")
    code = "\n".join(EXAMPLES[page])
    if "model.onnx" in code:
        assert main(["export", "model.pth", "--out", "model.onnx"]) == 0
    names = {}
    exec(code, names)
    detections = [value for value in names.values() if isinstance(value, Detections)]
    assert any(map(len, detections)) == bool(re.search(r"\bdetector\(", code))
