"""Imports crowd_yolo_mmdet just before a program first imports an OpenMMLab package.

MMDetection's own `test.py` imports `mmcv.ops` before it reads a config, which fails on mmcv-lite unless the patches in
`crowd_yolo_mmdet.compat` are in place. This module is installed at the top level and imported at interpreter startup by
`crowd_yolo_mmdet.pth`, so it must import nothing that is not loaded already.
"""

import sys


class _OpenMMLabImportFinder:
    @classmethod
    def find_spec(cls, name: str, _path: object = None, _target: object = None) -> object:
        if name not in ("mmengine", "mmcv", "mmdet"):
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(cls)  # type: ignore[arg-type]
        __import__("crowd_yolo_mmdet")
        return find_spec(name)  # through the import hooks that the package has just registered


sys.meta_path.insert(0, _OpenMMLabImportFinder)  # type: ignore[arg-type]
