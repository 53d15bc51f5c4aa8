import os

import pytest

from crowd_yolo_mmdet import cpu_count


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 3),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        (None, {}, 16),
    ],
)
def test_cpu_count_is_the_lesser_of_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(cpu_count, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_count, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert cpu_count.get_cpu_count() == expected
