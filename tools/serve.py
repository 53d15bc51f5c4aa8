"""`crowd-yolo serve`, from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from crowd_yolo_mmdet.cli import run_and_exit

if __name__ == "__main__":
    run_and_exit(["serve", *sys.argv[1:]])
