"""Ray's autoscaler, its memory monitor, Ray Client and `uv run`."""

import json
import shutil
import subprocess
from pathlib import Path

import msgspec
import psutil
import pytest

from tests.support.cluster.sandbox import start_cluster
from tests.support.cluster.scenario import Scenario, get_expected_history

pytestmark = pytest.mark.slow

#: How much more memory this machine may use before Ray's monitor kills workers.
HEADROOM_BYTES = 3 << 30
#: For each line of input, prints what Ray's autoscaler would see.
AUTOSCALER_VIEW = """
import json, sys
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import NodeStatus

ray.init(sys.argv[1])
for _ in sys.stdin:
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    requests = state.pending_gang_resource_requests
    demand = [dict(item.resources_bundle) for group in requests for item in group.requests]
    idle = [node.total_resources for node in state.node_states if node.status == NodeStatus.IDLE]
    idle_cpus = sum(resources.get("CPU", 0) for resources in idle)
    print(json.dumps({"demand": demand, "idle_cpus": idle_cpus}), flush=True)
"""
MEMORY_TRAINABLE = """
    import time
    from walk import Walk, wait_at_gate

    class Allocator(Walk):
        def step(self):
            if self.config["stride"] == 2:
                wait_at_gate("step-1-1")
                blocks = []
                while len(blocks) < self.config["max_blocks"]:
                    blocks.append(b"x" * (32 << 20))
                    time.sleep(0.02)
            return super().step()
"""


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + HEADROOM_BYTES) / memory.total
    system_config = {"memory_usage_threshold": min(threshold, 0.95)}
    head_options = {"_system_config": system_config, "ray_client_server_port": 10001}
    library_directory = Path(msgspec.__file__).parent  # tunecli must bring what nodes lack.
    with start_cluster(tmp_path_factory, library_directory, **head_options) as cluster:
        cluster.set_nodes(a={"num_cpus": 2})
        yield cluster


def test_memory_monitor_fails_only_trial_that_used_memory(project, cluster):
    if psutil.virtual_memory().available < 2 * HEADROOM_BYTES:
        pytest.skip("this machine has too little free memory")
    project.write("allocator.py", MEMORY_TRAINABLE)
    config = {"max_blocks": 2 * HEADROOM_BYTES >> 25}
    run = Scenario(project, cluster, [1, 2], run="allocator.py:Allocator", config=config)
    run.block_step(0, 4)
    run.block_step(1, 1)
    run.start_run()
    run.wait_for_results(0, 3)
    (run.gates / "step-1-1.closed").unlink()
    [failed] = run.wait_for(lambda: run.read_events("Failed"))
    run.unblock_steps()
    notes = run.process.communicate()[1]
    assert failed["trial"] == 1
    assert "out of memory" in failed["reason"]
    assert "stopped answering" not in notes
    assert [event["trial"] for event in run.read_events("Finished")] == [0]
    # On a busy machine Ray's monitor can be faster than tunecli's, which costs the neighbour once.
    reasons = [event["reason"] for event in run.read_events("Requeued")]
    assert reasons in ([], ["node a ran out of memory"])


def test_run_works_through_ray_client(project, cluster):
    run = Scenario(project, cluster)
    project.run_cli("run", "spec.yaml", "--ray-address", "ray://127.0.0.1:10001")
    assert run.read_histories() == [get_expected_history(1), get_expected_history(2)]


def test_run_requests_node_from_autoscaler_and_leaves_unused_node_idle(project, cluster):
    if not shutil.which("uv"):
        pytest.skip("uv is not installed")
    observer = project.start(
        cluster.address, program=("-c", AUTOSCALER_VIEW), stdin=subprocess.PIPE
    )

    def read_autoscaler_view():
        print(file=observer.stdin, flush=True)
        return json.loads(observer.stdout.readline())

    run = Scenario(project, cluster, [1, 2], resources_per_trial={"cpu": 3})
    run.block_step(1, 2)
    run.start_run(launcher=("uv", "run", "--no-project", "--offline"))
    run.wait_for(lambda: read_autoscaler_view()["demand"] == [{"CPU": 3}] * 2)
    cluster.add_node("b", num_cpus=3)
    run.wait_for_results(1, 1)
    run.wait_for(lambda: read_autoscaler_view() == {"demand": [], "idle_cpus": 2})
    run.unblock_steps()
    assert "waiting for a node to join" in run.wait_for_success()
    assert run.read_histories() == [get_expected_history(1), get_expected_history(2)]
    observer.communicate()
    # Ray's integration with uv would have uploaded the project as a `working_dir`.
    assert not list(cluster.directory.glob("ray/*/runtime_resources/working_dir_files/*"))


def test_idle_node_gets_new_actor_for_lost_trial(project, cluster):
    cluster.set_nodes(a={"num_cpus": 2}, b={"num_cpus": 3})
    run = Scenario(project, cluster, [1])
    run.block_step(0, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    run.wait_for(lambda: len(list(cluster.scratch.glob("tunecli_node_*"))) == 1)
    run.kill_node_and_finish(0)
    assert sorted(run.get_trial_nodes(0)) == ["a", "b"]
    assert run.read_histories() == [get_expected_history(1)]
