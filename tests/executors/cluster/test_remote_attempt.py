"""How the loss of a node is charged to its attempts."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tunecli.executors.cluster.memory_monitor import MemoryUser
from tunecli.model.plan import TrialSettings
from tunecli.model.trial import Point, Trial

pytestmark = pytest.mark.slow

ATTEMPT_ID = 1


def get_exit_after_loss(directory, reason, loss_count=0, memory_user=None):
    from tunecli.executors.cluster.remote_attempt import RemoteAttempt

    trial = Trial(
        index=0, point=Point("0", {}), repeat=0, seed=0, name="t", directory_name="0", config={}
    )
    trial.losses = loss_count
    launch = SimpleNamespace(trial=trial, settings=TrialSettings(run=None), wait_at=(), restore=())
    context = Mock(experiment_directory=str(directory), job=Mock(upload_dir=None))
    connection = Mock(memory_user=memory_user or MemoryUser())
    attempt = RemoteAttempt(ATTEMPT_ID, context, launch, Mock(), connection)
    [(_, exited)] = attempt.handle_node_loss(reason)
    return exited


@pytest.fixture(autouse=True)
def _require_ray():
    pytest.importorskip("ray")


@pytest.mark.parametrize(
    ("loss_count", "reason", "stops_run"),
    [
        (0, "[Errno 28] its disk is full", False),
        (3, "[Errno 28] its disk is full", True),
        (3, "it is unreachable", False),
    ],
)
def test_node_loss_reports_full_disk_after_repeated_losses(tmp_path, loss_count, reason, stops_run):
    exited = get_exit_after_loss(tmp_path, reason, loss_count)
    assert exited.failure.disk_full is stops_run
    assert exited.lost is not stops_run


@pytest.mark.parametrize(("user_id", "is_lost"), [(ATTEMPT_ID, False), (2, True), (None, True)])
def test_node_loss_by_memory_fails_only_largest_user(tmp_path, user_id, is_lost):
    from tunecli.executors.cluster.node_connection import OUT_OF_MEMORY

    exited = get_exit_after_loss(tmp_path, OUT_OF_MEMORY, memory_user=MemoryUser(user_id, 1 << 30))
    assert exited.lost is is_lost
    assert "out of memory" in exited.failure.reason
