"""`stop`, `add` and `update` for a run on a cluster."""

import pytest

from tests.runner.test_control import SPEC, TRAINABLE, wait_for_results
from tunecli.runner.control_client import request_add, request_stop, request_update
from tunecli.store.reader import read_snapshot

pytestmark = pytest.mark.slow


def test_requests_reach_trials_on_a_node(project, cluster):
    cluster.set_nodes(a={"num_cpus": 2})
    project.write("train.py", TRAINABLE)
    project.write("spec.yaml", SPEC)
    directory = str(project.path / "tune_results/spec")
    runner = project.start("run", "spec.yaml", "--ray-address", cluster.address, "-j", 1)
    wait_for_results(directory, [0])
    request_add(directory, "{x: 0.5}")
    request_update(directory, [], 2)
    request_stop(directory, ["0"])
    wait_for_results(directory, [1, 2])
    request_update(directory, ["stop.training_iteration=2"], None)
    _, stderr = runner.communicate()
    assert runner.returncode == 0, stderr
    stopped, added, sampled = read_snapshot(directory).state.trials
    assert (stopped.cause, added.cause, sampled.cause) == ("user", "rule", "rule")
    assert list(project.list_trial_directories()[0].glob("checkpoint_*"))
    assert added.config["x"] == 0.5
