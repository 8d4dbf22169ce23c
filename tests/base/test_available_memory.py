"""A container's or a job's limit on memory counts, in either version of control groups."""

import pytest

from relight._base import control_groups
from relight._base.available_memory import available_memory

VERSION_1 = {
    "own": "5:memory:/job/step\n4:cpu,cpuacct:/pod",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "700",
    "memory/job/memory.stat": "total_active_file 20\ntotal_inactive_file 3",
}
VERSION_2 = {
    "own": "0::/job/step",
    "job/step/memory.max": "max",
    "job/memory.max": "1000",
    "job/memory.current": "700",
    "job/memory.stat": "active_file 20\ninactive_file 3",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_room_is_what_a_limit_leaves_with_the_cached_files(files, monkeypatch, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(control_groups, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(control_groups, "_MOUNT", tmp_path)
    assert available_memory() == 323
