"""Nodes and runners are really killed, and every history must equal that of an undisturbed run."""

import signal

import psutil
import pytest

from tests.support.cluster.scenario import Scenario, get_expected_history
from tests.support.processes import has_ended, wait_until

pytestmark = pytest.mark.slow

ONE_CPU = {"num_cpus": 1}


def test_lost_trial_waits_until_node_joins(project, cluster):
    cluster.set_nodes(a=ONE_CPU, b=ONE_CPU)
    run = Scenario(project, cluster)
    run.block_step(0, 4)
    run.block_step(1, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    run.wait_for_results(1, 3)
    [killed_node] = run.get_trial_nodes(0)
    [other_node] = run.get_trial_nodes(1)
    assert {killed_node, other_node} == {"a", "b"}

    cluster.kill_node(killed_node)
    run.wait_for(lambda: run.read_events("Requeued", trial=0, lost=True))
    statuses = project.run_cli("status", "--format", "csv").stdout
    assert "PENDING" in statuses and "RUNNING" in statuses
    assert run.get_trial_nodes(0) == [killed_node]

    cluster.add_node(killed_node, **ONE_CPU)
    [restored] = run.wait_for(lambda: run.read_events("Restored", trial=0))
    assert (restored["rows"], restored["result"]["position"]) == get_expected_history(1)[1]
    run.unblock_steps()
    assert f"node {killed_node} is lost" in run.wait_for_success()
    assert run.get_trial_nodes(0) == [killed_node, f"{killed_node}#2"]
    assert run.get_trial_nodes(1) == [other_node]
    assert run.read_histories() == [get_expected_history(1), get_expected_history(2)]
    assert not run.read_events("Failed")


#: The command, which stops itself once the first chunk of a checkpoint has arrived.
STOP_IN_MID_CHECKPOINT = """
import signal
from tunecli.cli.main import main
from tunecli.executors.cluster import transfer

def apply_and_stop(root, message, original=transfer.apply_message):
    original(root, message)
    if getattr(message, "path", "").endswith("checkpoint_000004/padding"):
        transfer.apply_message = original
        signal.raise_signal(signal.SIGSTOP)

transfer.apply_message = apply_and_stop
main()
"""


def test_node_loss_during_transfer_restores_previous_checkpoint(project, cluster):
    cluster.set_nodes(a=ONE_CPU, b=ONE_CPU)
    run = Scenario(project, cluster, [1], config={"padding": {"4": 64 << 20}})
    run.start_run(program=("-P", "-c", STOP_IN_MID_CHECKPOINT))
    run.wait_for(lambda: list(run.directory.glob("*/.partial_transfer/checkpoint_000004/padding")))
    run.wait_for(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED)
    [killed_node] = run.get_trial_nodes(0)
    [node_copy] = cluster.scratch.glob("*/[0-9]*/.partial_/checkpoint_000004")
    cluster.kill_node(killed_node)
    wait_until(lambda: not node_copy.exists())
    run.process.send_signal(signal.SIGCONT)
    run.wait_for_success()
    assert run.get_restored_result_counts() == [2]
    assert sorted(run.get_trial_nodes(0)) == ["a", "b"]
    assert run.read_histories() == [get_expected_history(1)]
    [trial] = project.list_trial_directories()
    assert (trial / "checkpoint_000004" / "padding").stat().st_size == 64 << 20


HYPERBAND = {"type": "hyperband", "max_t": 9}
PBT = {
    "type": "pbt",
    "time_attr": "training_iteration",
    "perturbation_interval": 3,
    "synch": True,
    "hyperparam_mutations": {"stride": [1, 2, 3, 4, 5]},
}


@pytest.mark.parametrize("scheduler", [HYPERBAND, PBT], ids=["hyperband", "pbt"])
def test_node_loss_keeps_decisions_of_pausing_scheduler(project, cluster, scheduler):
    cluster.set_nodes(a=ONE_CPU, b=ONE_CPU)
    stop = {"training_iteration": 9}
    run = Scenario(project, cluster, range(1, 9), scheduler=scheduler, stop=stop)
    expected = run.run_local_baseline()
    assert expected != [get_expected_history(stride, 9) for stride in range(1, 9)]
    # Under PBT the worst trial, which by then has another trial's state; under HyperBand the best.
    killed_trial = 0 if scheduler is PBT else 7
    run.block_step(killed_trial, 6)
    run.start_run()
    run.wait_until_blocked(killed_trial, 6)
    run.kill_node_and_finish(killed_trial)
    assert run.read_events("Paused") and run.read_histories() == expected


SCRIPT = """
    import json, os, sys
    from walk import wait_at_gate

    state = os.path.join(sys.argv[1], "state")
    done, position = json.load(open(state)) if "--resume" in sys.argv else (0, 0)
    for step in range(done + 1, 7):
        wait_at_gate(f"step-0-{step}")
        position += step
        print(json.dumps({"training_iteration": step, "position": position}))
        if step % 2 == 0:
            with open(state, "w") as file:
                json.dump([step, position], file)
"""


def test_lost_script_resumes_from_its_checkpoint(project, cluster):
    cluster.set_nodes(a=ONE_CPU, b=ONE_CPU)
    project.write("script.py", SCRIPT)
    command = "python script.py {checkpoint_dir} {stride}"
    run = Scenario(project, cluster, [1], command=command, resume_args="--resume")
    run.block_step(0, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    run.wait_for(
        lambda: any(path.read_text() for path in run.directory.glob("0*/checkpoint/state"))
    )
    run.kill_node_and_finish(0)
    assert run.get_restored_result_counts() == [2]
    assert run.read_histories() == [get_expected_history(1)]


def test_run_resumes_between_local_and_cluster_after_kill_and_interrupt(project, cluster):
    cluster.set_nodes(**{next(iter(cluster.nodes), "a"): ONE_CPU})
    # Unreachable, because a trial takes any number of steps while the stop request is in transit.
    run = Scenario(project, cluster, [1], stop={"training_iteration": 10**9})
    for step in (4, 7, 10):
        run.block_step(0, step)

    def open_gate(step):
        (run.gates / f"step-0-{step}.closed").unlink()

    run.process = project.start("run", "spec.yaml")
    run.wait_for_results(0, 3)
    run.process.kill()
    run.process.communicate()
    open_gate(4)

    run.start_run("resume")
    run.wait_for_results(0, 3 + 4)
    trial = psutil.Process(run.read_events("Reported")[-1]["result"]["pid"])
    run.process.kill()
    run.process.communicate()
    wait_until(lambda: not cluster.list_remaining_resources())
    assert has_ended(trial)
    open_gate(7)

    run.start_run("resume")
    run.wait_until_blocked(0, 10)
    run.process.send_signal(signal.SIGTERM)
    next(line for line in run.process.stderr if "stopping" in line)
    open_gate(10)
    run.process.communicate()
    assert run.process.returncode == 143
    assert not cluster.list_remaining_resources()

    [history] = run.read_histories()
    last_iteration, _ = history[-1]
    project.run_cli("resume", "--set", f"stop.training_iteration={last_iteration + 2}")
    assert last_iteration >= 10
    assert run.get_restored_result_counts() == [2, 6, last_iteration]
    assert [bool(node) for node in run.get_trial_nodes(0)] == [False, True, True, False]
    assert run.read_histories() == [get_expected_history(1, last_iteration + 2)]
