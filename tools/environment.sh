# Sourced by the other scripts: installs the project into .venv, with the extras in $1, and enters it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-$(command -v "python$(cat .python-version)" || echo python3)}" -m venv .venv
source .venv/bin/activate
echo "Installing into .venv; the first time takes a few minutes." >&2
pip install --quiet --editable ".${1:-}"
# The OpenCV that MMEngine asks for needs libGL, which slim servers lack.
python -c "import cv2" 2>/dev/null || pip install --quiet --force-reinstall --no-deps opencv-python-headless
