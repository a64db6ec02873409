"""`--slurm`, and the job script of docs/recipes.md, on a real SLURM cluster with two CPUs."""

import json
import re
import stat
import time
from pathlib import Path

import pytest

from tests.support.cluster.scenario import Scenario, get_expected_history
from tests.support.processes import wait_until
from tests.support.project import REPOSITORY_ROOT
from tunecli.worker.bootstrap import PROCESS_TAG_VARIABLE

pytestmark = pytest.mark.slow

#: Prints the status with which the head at the given address answers a client that has no token.
CLIENT_WITHOUT_TOKEN = """
import grpc, sys
call = grpc.insecure_channel(sys.argv[1]).unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
print(call.future(b"", timeout=60).code().name)
"""


@pytest.fixture(autouse=True)
def _require_ray():
    pytest.importorskip("ray")


def read_job_states(run):
    status = json.loads(run.project.run_cli("status", "--format", "json").stdout)
    return sorted(job["state"] for job in status["experiments"][0]["slurm_jobs"])


def assert_cluster_is_private(project):
    processes = project.list_processes()
    [token] = {process.environ().get("RAY_AUTH_TOKEN") for process in processes} - {None}
    trials = [process for process in processes if PROCESS_TAG_VARIABLE in process.environ()]
    assert trials
    assert not any("RAY_AUTH_TOKEN" in process.environ() for process in trials)
    command_lines = " ".join(word for process in processes for word in process.cmdline())
    assert token not in command_lines
    ray_directories = set(map(Path, re.findall(r"--temp_dir=(\S+)", command_lines)))
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in ray_directories} == {0o700}
    for directory in (project.path, *ray_directories):
        for path in directory.rglob("*"):
            assert not (path.is_file() and token.encode() in path.read_bytes()), path
    [address] = set(re.findall(r"ray_processes node (\S+)", command_lines))
    client = project.start(address, program=("-c", CLIENT_WITHOUT_TOKEN))
    assert client.communicate()[0] == "UNAUTHENTICATED\n"


def test_run_reports_rejected_sbatch_once(project, cluster):
    project.write("spec.yaml", "command: 'true'")
    stderr = project.run_cli("run", "spec.yaml", "--slurm", "partition=typo", status=2).stderr
    assert "typo" in stderr
    assert len(stderr.splitlines()) == 1
    assert not (project.path / "tune_results").exists()


def test_run_replaces_cancelled_job_and_releases_idle_jobs(project, cluster):
    cluster.run_options += ("--slurm-jobs", "3")
    run = Scenario(project, cluster, [1, 2, 3])
    for trial in range(3):
        run.block_step(trial, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    run.wait_for_results(1, 3)
    run.wait_for(lambda: read_job_states(run) == ["PENDING", "RUNNING", "RUNNING"])
    assert "SLURM jobs: 2 running, 1 pending" in project.run_cli("status").stdout
    assert_cluster_is_private(project)

    cluster.kill_node(run.get_trial_nodes(0)[0])
    run.wait_for(lambda: run.read_events("Requeued", trial=0))
    # The queued job may have taken trial 2 before the loss was noticed, leaving no CPU for trial 0.
    for trial in (1, 2):
        (run.gates / f"step-{trial}-4.closed").unlink()
    run.wait_for(lambda: run.read_events("Restored", trial=0))
    last_job_id = run.get_trial_nodes(0)[-1].removeprefix("job")
    run.wait_for(lambda: cluster.list_jobs() == {last_job_id: "RUNNING"})

    run.unblock_steps()
    run.wait_for_success()
    assert run.get_restored_result_counts() == [2]
    assert run.read_histories() == [get_expected_history(stride) for stride in (1, 2, 3)]
    assert not run.read_events("Failed")
    assert "RUNNING" not in cluster.list_jobs().values()


def test_run_survives_time_limit_and_leaves_no_job_when_killed(project, cluster):
    cluster.run_options = ("--slurm", "time=10,cpus-per-task=2", "--slurm-jobs", "2")
    run = Scenario(project, cluster, [1, 2], resources_per_trial={"cpu": 2})
    run.block_step(0, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    job_id = run.get_trial_nodes(0)[0].removeprefix("job")
    # The shortest limit that sbatch accepts is a minute. This moves the job's limit to now.
    cluster.run_command("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    run.wait_for(lambda: run.read_events("Restored", trial=0))
    assert "JobState=TIMEOUT" in cluster.run_command("scontrol", "show", "job", job_id)

    run.wait_for(lambda: sorted(cluster.list_jobs().values()) == ["PENDING", "RUNNING"])
    run.process.kill()
    run.process.communicate()
    wait_until(lambda: not cluster.list_jobs() and not project.list_processes())

    run.unblock_steps()
    run.start_run("resume")
    run.wait_for_success()
    assert run.get_restored_result_counts() == [2, 2]
    assert run.read_histories() == [get_expected_history(1), get_expected_history(2)]
    assert not run.read_events("Failed")


def test_recipe_requeues_its_job_before_time_limit(project, cluster):
    run = Scenario(project, cluster, [1], stop={"training_iteration": 10**9}, checkpoint_freq=0)
    run.block_step(0, 4)
    recipes = (REPOSITORY_ROOT / "docs/recipes.md").read_text()
    project.write("job.sh", re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", recipes, re.S)[1])
    command = ("sbatch", "--parsable", "--cpus-per-task=1", "job.sh")
    job_id = cluster.run_command(*command, cwd=project.path, env=project.env).strip()
    log_path = project.path / f"slurm-{job_id}.out"
    wait_until((run.gates / "step-0-4.reached").exists)

    # This is what `--signal=B:USR1@120` sends, without the wait for SLURM's periodic check.
    cluster.run_command("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: "stopping" in log_path.read_text())
    run.unblock_steps()
    wait_until(lambda: cluster.list_jobs() == {job_id: "PENDING"})
    # SLURM would wait 2 minutes. It rejects a restart within the second of the job's end.
    restart_time = time.time() + 2
    wait_until(lambda: time.time() > restart_time)
    cluster.run_command("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    [restored] = wait_until(lambda: run.read_events("Restored"))
    assert restored["rows"] >= 4

    cluster.run_command("scancel", job_id)
    wait_until(lambda: not cluster.list_jobs())
    [history] = run.read_histories()
    assert history == get_expected_history(1, len(history))
    assert len(run.read_events("Closed")) == 2
    assert not run.read_events("Failed")
