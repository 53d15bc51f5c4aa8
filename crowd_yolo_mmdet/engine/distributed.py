"""Starts the processes of a run, and keeps their decisions equal."""

import atexit
import gc
import os

import torch
from mmengine import Config
from mmengine.dist import all_reduce, get_backend, init_dist, is_distributed

from ..errors import InputError

# The number of iterations between operations that make the host wait for an accelerator.
DEVICE_SYNC_INTERVAL = 20


def init_distributed(launcher: str, cfg: Config) -> None:
    """Connect this run's processes. On CPUs that means gloo, which MMEngine cannot start without CUDA."""
    cfg.launcher = launcher if launcher != "none" or int(os.environ.get("WORLD_SIZE", 1)) == 1 else "pytorch"
    if cfg.launcher == "none" or is_distributed():
        return
    if torch.cuda.is_available():
        init_dist(cfg.launcher, **cfg.get("env_cfg", {}).get("dist_cfg", {}))
    elif cfg.launcher == "pytorch" and "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        atexit.register(_destroy_process_group)
    else:
        raise InputError("several CPU processes are started by torchrun, with `launcher=pytorch`")


def _destroy_process_group() -> None:
    """Join gloo's threads. One that frees a tensor during interpreter shutdown aborts the process."""
    gc.collect()  # they end only with the last reference to the group, and the finished run's model holds one
    if is_distributed():
        torch.distributed.destroy_process_group()


def is_sync_iteration(iteration: int) -> bool:
    """Whether ranks may call `reduce_max` now. Over NCCL it waits for the device, so most iterations skip it."""
    return not is_distributed() or get_backend() == "gloo" or iteration % DEVICE_SYNC_INTERVAL == 0


def reduce_max(value: float) -> float:
    """Return the maximum of `value` over all ranks, each of which must call this."""
    if not is_distributed():
        return value
    tensor = torch.tensor(float(value), dtype=torch.float64)
    all_reduce(tensor, "max")
    return tensor.item()
