#!/usr/bin/env bash
# Installs, and runs the tests with one worker for each core, up to 4. Arguments go to pytest; `-n 0` runs serially.
source "$(dirname "$0")/environment.sh" "[deploy,serve,test]"

worker_count=$(python -c "import os; print(min(os.process_cpu_count(), 4))")
OMP_NUM_THREADS=1 pytest -n "$worker_count" --dist worksteal "$@"
