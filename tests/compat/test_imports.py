import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "imports",
    [
        "import crowd_yolo_mmdet; assert 'torch' not in sys.modules",
        "import mmdet.registry, crowd_yolo_mmdet",
        "import crowd_yolo_mmdet.compat.checkpoints",
    ],
)
def test_components_are_registered_in_any_import_order(imports, pytestconfig):
    check = "from mmdet.registry import *; MODELS.module_dict['NASFPNYOLOV3Neck'], METRICS.module_dict['CrowdMetric']"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {check}"], check=True, cwd=pytestconfig.rootpath)
