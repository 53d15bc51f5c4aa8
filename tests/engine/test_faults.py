"""Real processes, with real signals."""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.engine.work_dir import lock_work_dir
from crowd_yolo_mmdet.errors import InputError

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def arguments(trained, tmp_path):
    return [str(trained.config), "--work-dir", str(tmp_path), "--cfg-options", "train_cfg.max_epochs=12"]


@pytest.fixture
def start_training(trained, arguments, pytestconfig):
    """Starts a run that saves after every iteration, so that a kill is likely to arrive during a save."""
    script = [sys.executable, pytestconfig.rootpath / "tools/train.py"]
    command = [*script, "--data", trained.data, *arguments, "default_hooks.resume.interval_seconds=0"]
    return lambda *more, **options: subprocess.Popen([*command, *more], **PIPES, **options)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_a_run_survives_a_kill_and_then_a_full_disk(start_training, arguments, tmp_path, capsys):
    path = tmp_path / "resume.pth"
    with start_training("--resume") as process:
        wait_until(lambda: path.exists() and any(tmp_path.glob(".resume.pth.*")), process)
        process.kill()
        assert "starts afresh" in process.stderr.read()
    content = path.read_bytes()
    stored = Checkpoint.read(path).training
    assert 0 < stored["iter"] < 12

    limit = len(content) // 2
    with start_training(
        "--resume", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    ) as process:
        error = process.communicate()[1]
    assert process.returncode == 1 and "resume.pth" in error and "Traceback" not in error
    assert path.read_bytes() == content

    step_counts = []  # AdamW counts the updates of each parameter in its state

    def record(optimizer, *_):
        step_counts.append(int(max(state["step"] for state in optimizer.state.values())))

    with register_optimizer_step_post_hook(record):
        assert main(["train", *arguments, "--resume"]) == 0  # the data is remembered
    assert sorted(set(step_counts)) == list(range(stored["iter"] + 1, 13))
    assert "Saw 96 images" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.glob("*.pth*")) == ["model.pth"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_to_the_process_group_saves_with_loader_workers(start_training, arguments, tmp_path, capsys, number):
    path = tmp_path / "resume.pth"
    workers = ["train_dataloader.num_workers=1", "train_dataloader.persistent_workers=True"]
    with start_training(*workers, "--minutes", "60", "--false-alarm-rate", "0.2", start_new_session=True) as process:
        wait_until(path.exists, process)
        os.killpg(process.pid, number)
        error = process.communicate(timeout=300)[1]
    assert process.returncode == 130 and "Continue with --resume" in error and "Traceback" not in error
    stored = Checkpoint.read(path)
    assert stored.training["notes"]["minutes"] == 60 and stored.training["seconds"] > 0

    if number == signal.SIGINT:  # only the minutes that are left are used
        stored.training["seconds"] = 3600
        stored.write(path)
        assert main(["train", *arguments, "--resume"]) == 0
        assert f"Saw {stored.training['images_seen'] + 8} images in 60." in capsys.readouterr().err
    else:  # a new length replaces them
        epochs = stored.training["iter"] + 3
        assert main(["train", *arguments, "--resume", str(path), "--epochs", str(epochs)]) == 0
        assert f"Saw {8 * epochs} images" in capsys.readouterr().err
    assert Checkpoint.read(tmp_path / "model.pth").card.calibration["false_alarm_rate"] == 0.2


def test_two_runs_cannot_share_a_directory(tmp_path):
    with (
        lock_work_dir(tmp_path, "a", False),
        pytest.raises(InputError, match="another run"),
        lock_work_dir(tmp_path, "b", True),
    ):
        pass


# Runs a script, and names the threads that are left once all its exit handlers have run.
THREAD_REPORTER = """
import atexit, pathlib, runpy, sys
names = lambda: [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: sys.stderr.write(f"threads left: {names()}\\n"))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_two_processes_train_and_validate_as_one_process_does(trained, tmp_path, pytestconfig, capsys):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *("--no-python", sys.executable, "-c", THREAD_REPORTER),
    ]
    common = [str(trained.config), "--data", str(trained.data)]
    options = ["--weights", trained.model, "--launcher", "pytorch", "--cfg-options", "train_cfg.max_epochs=3"]
    command = [*torchrun, pytestconfig.rootpath / "tools/train.py", *common, "--work-dir", tmp_path, *options]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    distributed = subprocess.run(command, **PIPES, cwd=tmp_path, env=os.environ | loopback, timeout=600)
    assert distributed.returncode == 0, distributed.stderr
    remaining = re.findall("threads left: .*", distributed.stderr)
    assert len(remaining) == 2 and "gloo" not in str(remaining)  # they would abort the exit, intermittently
    assert main(["test", *common, str(tmp_path / "model.pth")]) == 0
    together, alone = (re.findall(r"\d+\.\d\b", out) for out in (distributed.stdout, capsys.readouterr().out))
    assert together == alone and float(alone[0]) > 0
