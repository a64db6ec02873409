"""How many jobs are submitted, and when the run stops, with a simulated SLURM."""

from itertools import count
from types import SimpleNamespace

import pytest

from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.slurm.commands import SlurmError
from tunecli.executors.slurm.options import parse_sbatch_options
from tunecli.model.errors import RunnerError, TuneError
from tunecli.store.slurm_jobs import SlurmJob

pytestmark = pytest.mark.slow

ONE_CPU = {"cpu": 1}


class SimulatedSlurm:
    """The client of an autoscaler, whose updates the test runs on a simulated clock."""

    def __init__(self, directory, options, max_job_count):
        pytest.importorskip("ray")
        from tunecli.executors.slurm.autoscaler import SlurmAutoscaler

        self.options = parse_sbatch_options(options)
        self.job_name = "test"
        self.jobs = {}
        self.max_queue_length = 100
        self.now = 0
        self._job_ids = map(str, count(1))
        self.autoscaler = SlurmAutoscaler(self, self.submit_job, max_job_count)
        self.autoscaler.close()  # Ends its thread.
        self.autoscaler._is_closed = False
        self.autoscaler.open_directory(str(directory), MessageQueue())

    def submit_job(self, directories):
        if len(self.jobs) >= self.max_queue_length:
            raise SlurmError("QOSMaxSubmitJobPerUserLimit")
        job_id = next(self._job_ids)
        self.jobs[job_id] = SlurmJob(job_id, "PENDING")
        return job_id

    def list_jobs(self):
        return dict(self.jobs)

    def cancel_jobs(self, job_ids):
        for job_id in job_ids:
            del self.jobs[job_id]

    def run_update(self, demand, nodes=()):
        self.now += 60
        self.autoscaler.update_demand(demand, list(nodes))
        self.autoscaler._update_jobs(self.now)


@pytest.mark.parametrize(
    ("options", "demand", "expected_count"),
    [
        ("cpus-per-task=4", [ONE_CPU] * 9, 3),
        ("cpus-per-task=4", [ONE_CPU] * 99, 5),
        ("cpus-per-task=8,gres=gpu:1", [{"cpu": 1, "gpu": 0.5}] * 4, 2),
        ("cpus-per-task=4", [], 0),
    ],
)
def test_autoscaler_submits_jobs_for_demand(tmp_path, options, demand, expected_count):
    slurm = SimulatedSlurm(tmp_path, options, max_job_count=5)
    for _ in range(3):
        slurm.run_update(demand)
        assert len(slurm.jobs) == expected_count


def test_autoscaler_cancels_newest_surplus_jobs(tmp_path):
    slurm = SimulatedSlurm(tmp_path, "cpus-per-task=1", max_job_count=3)
    for trial_count in (3, 1, 1):
        slurm.run_update([ONE_CPU] * trial_count)
    assert list(slurm.jobs) == ["1"]


def test_autoscaler_retries_submission_beyond_queue_limit(tmp_path):
    slurm = SimulatedSlurm(tmp_path, "cpus-per-task=1", max_job_count=3)
    slurm.max_queue_length = 1
    for _ in range(10):
        slurm.run_update([ONE_CPU] * 3)
    slurm.max_queue_length = 3
    slurm.run_update([ONE_CPU] * 3)
    assert len(slurm.jobs) == 3


def test_autoscaler_stops_run_with_log_of_jobs_that_never_join(tmp_path):
    slurm = SimulatedSlurm(tmp_path, "", max_job_count=1)
    (tmp_path / "slurm/3.log").write_text("python: not found\n")
    with pytest.raises(RunnerError, match=r"job 3 .*python: not found"):
        for _ in range(4):
            slurm.run_update([ONE_CPU])
            slurm.jobs.clear()


def test_autoscaler_stops_run_if_trial_exceeds_job(tmp_path):
    slurm = SimulatedSlurm(tmp_path, "cpus-per-task=2", max_job_count=1)
    with pytest.raises(TuneError, match=r"cpu: 3.*cpus-per-task"):
        slurm.autoscaler.check_resources({"cpu": 3})
    demand = [{"cpu": 1, "gpu": 1}]
    slurm.run_update(demand)
    with pytest.raises(RunnerError, match=r"gpu: 1.*gres"):
        slurm.run_update(demand, [SimpleNamespace(label="job1", name="job1", capacity={"cpu": 2})])
