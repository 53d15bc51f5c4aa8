import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "crowd_yolo_mmdet"
# A package may import those of its own layer and of later ones.
LAYERS = [
    {"__main__", "cli"},
    {"serving", "apis"},
    {"engine", "inference", "export", "evaluation"},
    {"checkpoint", "models", "datasets", "visualization"},
    {"annotations", "io", "ops", "compat"},
    {"records", "errors", "progress", "cpu_count"},
]


def find_imports():
    """For each top-level package or module, the others that it imports, even inside functions."""
    imports = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level and parts[0] != "__init__":
                module = resolve_name("." * node.level + (node.module or ""), ".".join(["root", *parts[:-1]]))
                targets = module.split(".")[1:2] or [alias.name for alias in node.names]
                imports[parts[0]] |= set(targets) - {parts[0], "__version__"}
    return imports


def test_imports_point_down_the_layers_without_cycles():
    imports, layers = find_imports(), {name: index for index, layer in enumerate(LAYERS) for name in layer}
    assert "models" in imports["checkpoint"]
    imports["records"].remove("visualization")  # `Detections.plot` imports it when it is called
    assert [(a, b) for a, targets in imports.items() for b in targets if layers[b] < layers[a]] == []
    assert "inference" not in imports["engine"] and "engine" not in imports["inference"]
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize("name", ["datasets", "engine", "models"])
def test_each_package_of_components_can_be_the_first_import(name, pytestconfig):
    subprocess.run([sys.executable, "-c", f"import crowd_yolo_mmdet.{name}"], check=True, cwd=pytestconfig.rootpath)
