"""Which trial is charged when a node with 10 GiB in use by other programs nears 50 GiB."""

import os

import pytest

from tunecli.executors.cluster import memory_monitor
from tunecli.executors.cluster.memory_monitor import MemoryMonitor

GIB = 1 << 30


@pytest.mark.parametrize(
    ("node_gib", "used_gib", "requested_gib", "expected_user", "must_kill"),
    [
        (12, (1, 1), (0, 0), None, False),
        (40, (5, 25), (0, 0), 1, False),
        (49, (5, 34), (0, 0), 1, True),
        (49, (14, 25), (4, 30), 0, True),
        (49, (14, 25), (20, 30), None, False),
        (49, (1, 2), (0, 0), None, False),
    ],
    ids=["idle", "high", "critical", "over request", "within requests", "other program"],
)
def test_check_memory_selects_responsible_trial(
    monkeypatch, node_gib, used_gib, requested_gib, expected_user, must_kill
):
    readings = iter([10 * GIB, node_gib * GIB])
    monkeypatch.setattr(memory_monitor.ray_internals, "get_used_memory", readings.__next__)
    monkeypatch.setattr(memory_monitor, "_measure_process_tree", lambda pid: used_gib[pid] * GIB)
    workers = {index: (index, gib * GIB) for index, gib in enumerate(requested_gib)}
    monitor = MemoryMonitor(50 * GIB, lambda: workers)
    assert monitor.check_memory() is must_kill
    assert monitor.largest_user.attempt_id == expected_user


def test_measure_process_tree_counts_allocated_memory():
    block = b"x" * (64 << 20)
    assert memory_monitor._measure_process_tree(os.getpid()) > len(block)
