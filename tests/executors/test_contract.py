"""The `Executor` contract, with real processes, for the local pool and for a Ray cluster."""

import os
import signal
import textwrap
import threading
import time
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from tests.support.cluster.proxy import ExecutorProxy
from tests.support.cluster.sandbox import start_cluster
from tests.support.executor_harness import ExecutorHarness
from tests.support.processes import has_ended, wait_until
from tunecli.executors.base import NodesChanged
from tunecli.executors.local import LocalExecutor
from tunecli.executors.machine import Machine
from tunecli.model.commands import (
    Exited,
    Kill,
    RestorePoint,
    StopRequest,
    TrialDirective,
    WaitRequest,
)
from tunecli.model.decisions import Action
from tunecli.model.errors import TuneError
from tunecli.model.events import Restored
from tunecli.model.plan import Script, TrainableCapabilities
from tunecli.model.stopping import Threshold
from tunecli.store import checkpoints
from tunecli.trainable.base import Trainable

SLEEP_WITH_A_CHILD = """
child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
tunecli.report(child=child.pid)
time.sleep(1000)
"""
CHECKPOINTING_CODE = """
    import glob, tunecli

    def train(config):
        for step in range(12):
            with tunecli.checkpoint_dir(step) as directory, open(f"{directory}/data", "wb") as file:
                file.truncate(8 << 20)
            tunecli.report(unsent=len(glob.glob("checkpoint_*")))
"""


def make_thresholds(iteration):
    return (Threshold("training_iteration", iteration),)


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.slow)])
def make_executor(request, tmp_path_factory):
    if request.param == "local":
        yield lambda: LocalExecutor(Machine(cpus=2))
        return
    with start_cluster(tmp_path_factory) as cluster:
        cluster.add_node("a", num_cpus=3)
        yield lambda: ExecutorProxy(cluster)


@pytest.fixture(scope="module")
def executor(make_executor):
    with closing(make_executor()) as executor:
        yield executor


@pytest.fixture
def harness(executor, tmp_path):
    return ExecutorHarness(executor, tmp_path)


def test_prepare_job_reports_capabilities_and_writes_nothing(harness):
    prepared = harness.prepare_job("train.py:Sum")
    assert prepared.capabilities == TrainableCapabilities("class", can_checkpoint=True)
    assert list(prepared.source_digests) == [str(harness.code_directory / "train.py")]
    assert harness.prepare_job("train.py:count").capabilities == TrainableCapabilities(
        "function", can_checkpoint=False
    )
    assert not harness.experiment_directory.exists()


def test_prepare_job_rejects_broken_code_with_original_path(harness):
    (harness.code_directory / "broken.py").write_text("import nowhere_to_be_found\n")
    with pytest.raises(TuneError, match="nowhere_to_be_found") as caught:
        harness.prepare_job("broken.py:train")
    assert f'File "{harness.code_directory}/broken.py", line 1' in str(caught.value)


def test_launch_yields_ordered_results_then_one_exit(harness):
    harness.prepare_job("train.py:count")
    harness.launch_trial(0, {"to": 300})
    harness.launch_trial(1, {"to": 200})
    for index, length in enumerate((300, 200)):
        *results, exited = harness.read_until_blocked_or_exited(index)
        assert [message.result["number"] for message in results] == list(range(length))
        assert exited == Exited(index, exited.time, attempt=1)
        assert (harness.get_trial_directory(index) / "output.log").read_text() == "counting\n"


def test_attempt_gets_new_process_in_trial_directory_and_appends_to_log(harness):
    harness.prepare_job("train.py:count")
    harness.get_trial_directory(0).mkdir(parents=True)
    (harness.get_trial_directory(0) / "notes").write_text("")
    harness.launch_trial(0, {"to": 1})
    first, _ = harness.read_until_blocked_or_exited()
    harness.launch_trial(0, {"to": 1})
    assert isinstance(harness.read_message(), Restored)
    harness.send_command(TrialDirective(0, Action.CONTINUE))
    second, _ = harness.read_until_blocked_or_exited()
    assert first.result["pid"] != second.result["pid"]
    assert second.result["calls"] == 1 and "notes" in second.result["cwd"]
    assert (harness.get_trial_directory(0) / "output.log").read_text() == "counting\n" * 2


@pytest.mark.parametrize("run", ["train.py:count", "train.py:Sum"])
def test_trial_waits_only_at_thresholds(harness, run):
    harness.prepare_job(run)
    harness.launch_trial(0, {"add": 1}, make_thresholds(3))
    assert [message.waiting for message in harness.read_until_blocked_or_exited()] == [
        False,
        False,
        True,
    ]
    harness.send_command(TrialDirective(0, Action.CONTINUE, make_thresholds(5)))
    assert [message.waiting for message in harness.read_until_blocked_or_exited()] == [False, True]
    assert harness.stop_trial() == []


@pytest.mark.parametrize("run", ["train.py:count", "train.py:Sum"])
def test_stop_request_makes_trial_wait_after_every_result(harness, run):
    harness.prepare_job(run)
    harness.launch_trial(0, {"add": 1})
    harness.send_command(StopRequest(0))
    assert harness.read_until_blocked_or_exited()[-1].waiting
    harness.send_command(TrialDirective(0, Action.CONTINUE))
    assert harness.read_message().waiting
    harness.stop_trial()


def test_wait_request_makes_trial_wait_once(harness):
    harness.prepare_job("train.py:Sum")
    harness.launch_trial(0, {"add": 1})
    harness.send_command(WaitRequest(0))
    iteration = harness.read_until_blocked_or_exited()[-1].result["training_iteration"]
    harness.send_command(TrialDirective(0, Action.CONTINUE, make_thresholds(iteration + 2)))
    assert [message.waiting for message in harness.read_until_blocked_or_exited()] == [False, True]
    harness.stop_trial()


def test_unread_wait_request_does_not_make_trial_ignore_sigterm(harness):
    code = """
        import time, tunecli

        def train(config):
            tunecli.get_checkpoint()
            tunecli.report(score=1)
            time.sleep(20)
    """
    (harness.code_directory / "sleeping.py").write_text(textwrap.dedent(code))
    harness.prepare_job("sleeping.py:train")
    harness.launch_trial(0, {})
    harness.read_message()
    harness.send_command(WaitRequest(0))
    harness.send_command(Kill(0, force=False))
    assert harness.read_message().failure.exit_code == -signal.SIGTERM


def test_checkpoint_is_complete_when_its_event_arrives(harness):
    harness.prepare_job("train.py:Sum", checkpoint_freq=2)
    harness.launch_trial(0, {"add": 1, "bytes": 3_000_000}, make_thresholds(7))
    for iteration in range(1, 8):
        message = harness.read_message()
        assert bool(message.checkpoint) == (iteration % 2 == 0)
        if message.checkpoint:
            directory = harness.get_trial_directory(0) / message.checkpoint.name
            assert checkpoints.verify_checkpoint(str(directory)).iteration == iteration
    [saved] = harness.stop_trial(checkpoint=True)
    assert saved.checkpoint.name == "checkpoint_000007"
    names = [f"checkpoint_00000{iteration}" for iteration in (2, 4, 6, 7)]
    assert sorted(os.listdir(harness.get_trial_directory(0))) == [*names, "output.log"]


def test_restore_skips_damaged_checkpoint_without_overwriting_it(harness):
    harness.prepare_job("train.py:Sum", checkpoint_freq=1)
    harness.launch_trial(0, {"add": 10}, make_thresholds(2))
    records = [message.checkpoint for message in harness.read_until_blocked_or_exited()]
    harness.stop_trial()
    damaged = harness.get_trial_directory(0) / records[1].name / "total"
    damaged.write_text("99")
    points = tuple(RestorePoint("t0", record.name, record.rows) for record in reversed(records))
    harness.launch_trial(0, {"add": 1}, restore=points)
    restored = harness.read_message()
    assert (restored.rows, restored.damaged) == (1, (records[1].name,))
    harness.send_command(TrialDirective(0, Action.CONTINUE, make_thresholds(2)))
    repeated = harness.read_message()
    assert (repeated.result["total"], repeated.checkpoint.name) == (11, "checkpoint_000002_2")
    harness.stop_trial()
    assert damaged.read_text() == "99"


def test_exploit_loads_source_checkpoint_in_same_process(harness):
    harness.prepare_job("train.py:Sum", checkpoint_freq=1)
    harness.launch_trial(0, {"add": 100}, make_thresholds(1))
    harness.launch_trial(1, {"add": 1}, make_thresholds(1))
    source = harness.read_message(0)
    target = harness.read_message(1)
    point = RestorePoint("t0", source.checkpoint.name, 1, target.result)
    harness.send_command(
        TrialDirective(1, Action.CONTINUE, make_thresholds(2), exploit=({"add": 5}, point))
    )
    after = harness.read_message(1).result
    assert (after["total"], after["pid"]) == (105, target.result["pid"])
    harness.stop_trial(0)
    harness.stop_trial(1)


def test_trial_starts_from_restore_setting(harness, tmp_path):
    (tmp_path / "elsewhere" / "empty").mkdir(parents=True)
    (tmp_path / "elsewhere" / "total").write_text("40")
    harness.prepare_job("train.py:Sum", restore=str(tmp_path / "elsewhere"))
    harness.launch_trial(0, {"add": 2}, make_thresholds(1))
    assert harness.read_message().result["total"] == 42
    harness.stop_trial()


def test_trial_files_are_visible_while_running_and_complete_at_exit(harness):
    harness.prepare_job("train.py:execute")
    code = """if True:
        os.makedirs("plots/old"); open("plots/a.txt", "w").write("first"); print("early")
        tunecli.report(step=1)
        open("plots/a.txt", "w").write("last"); os.rmdir("plots/old"); os.symlink("plots", "link")
        os.system("echo late >&2")
    """
    harness.launch_trial(0, {"do": code}, make_thresholds(1))
    assert harness.read_message().waiting
    plot = harness.get_trial_directory(0) / "plots" / "a.txt"
    log = harness.get_trial_directory(0) / "output.log"
    wait_until(lambda: plot.exists() and plot.read_text() == "first")
    wait_until(lambda: log.exists() and log.read_text() == "early\n")
    harness.send_command(TrialDirective(0, Action.CONTINUE))
    assert harness.read_message().failure is None
    assert (plot.read_text(), log.read_text()) == ("last", "early\nlate\n")
    assert os.listdir(harness.get_trial_directory(0) / "link") == ["a.txt"]


@pytest.mark.parametrize(
    ("code", "reason", "expected_detail"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero", 'File "{code}/train.py"'),
        ("print('final output'); os._exit(7)", "exited with status 7", "final output"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "killed by SIGSEGV", "Segmentation fault"),
    ],
)
def test_failure_reports_reason_and_details(harness, code, reason, expected_detail):
    harness.prepare_job("train.py:execute")
    harness.launch_trial(0, {"do": code})
    exited = harness.read_message()
    assert (exited.failure.reason, exited.lost) == (reason, False)
    assert expected_detail.format(code=harness.code_directory) in exited.failure.details


@pytest.mark.parametrize(
    ("run", "expected_exit_code"),
    [("train.py:execute", -signal.SIGUSR2), (Script(("sh", "-c", "exit 3")), 3)],
    ids=["function", "script"],
)
def test_failure_has_exit_code(harness, run, expected_exit_code):
    harness.prepare_job(run)
    harness.launch_trial(0, {"do": "os.kill(os.getpid(), signal.SIGUSR2)"})
    assert harness.read_message().failure.exit_code == expected_exit_code


def test_kill_ends_descendants_and_later_commands_are_dropped(harness):
    harness.prepare_job("train.py:execute")
    harness.launch_trial(0, {"do": SLEEP_WITH_A_CHILD})
    result = harness.read_message().result
    harness.send_command(Kill(0, force=True))
    assert harness.read_message().failure.reason.startswith("killed")
    assert not psutil.pid_exists(result["pid"]) and not psutil.pid_exists(result["child"])
    for command in (StopRequest(0), TrialDirective(0, Action.STOP), Kill(0, force=False)):
        harness.send_command(command)
    harness.launch_trial(1, {"do": ""})
    assert harness.read_message(1).failure is None


def test_kill_directly_after_launch_yields_exit(harness):
    harness.prepare_job("train.py:execute")
    harness.launch_trial(0, {"do": "time.sleep(1000)"})
    harness.send_command(Kill(0, force=True))
    exited = harness.read_message()
    assert exited.failure.reason.startswith("killed") and not exited.lost


def test_fork_server_death_loses_trial_and_next_trial_runs(harness):
    harness.prepare_job("train.py:execute")
    harness.launch_trial(0, {"do": "os.kill(os.getppid(), signal.SIGKILL); time.sleep(1000)"})
    exited = harness.read_message()
    assert exited.lost and "fork server" in exited.failure.reason
    harness.launch_trial(1, {"do": "tunecli.report(fine=True)"})
    assert harness.read_until_blocked_or_exited(1)[0].result["fine"]


OUTLIVE_FORK_SERVER = """
import ctypes
ctypes.CDLL(None).prctl(1, 0)  # Clears the parent-death signal, which widens the race.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
tunecli.report(fork_server=os.getppid())
signal.sigwait([signal.SIGUSR1])
import wave
"""


def test_messages_sent_after_fork_server_death_are_received(harness):
    if not isinstance(harness.executor, LocalExecutor):
        pytest.skip("the test cannot pause the reads of a node's pool")
    harness.prepare_job("train.py:execute")
    harness.launch_trial(0, {"do": OUTLIVE_FORK_SERVER})
    result = harness.read_message().result
    assert harness.executor.wait_for_messages(0) == []
    fork_server = psutil.Process(result["fork_server"])
    trial = psutil.Process(result["pid"])
    fork_server.kill()
    wait_until(lambda: has_ended(fork_server))
    trial.send_signal(signal.SIGUSR1)
    wait_until(lambda: has_ended(trial))
    exited = harness.read_message()
    assert exited.failure is None and not exited.lost
    harness.launch_trial(1, {"do": "tunecli.report(early='wave' in sys.modules)"})
    assert harness.read_until_blocked_or_exited(1)[0].result["early"]


def test_trial_receives_callable_config_object_and_environment(harness):
    class Scale:
        factor = 7

    class EnvironmentReader(Trainable):
        def step(self):
            names = ("GREETING", "OMP_NUM_THREADS")
            return {"seen": [self.config["scale"].factor, *map(os.environ.get, names)]}

    EnvironmentReader.__module__ = "__main__"  # As in a user's program.
    Scale.__module__ = "__main__"
    harness.job = replace(harness.job, env_vars={"GREETING": "hello", "OMP_NUM_THREADS": "3"})
    harness.prepare_job(EnvironmentReader)
    harness.launch_trial(0, {"scale": Scale()}, make_thresholds(1))
    assert harness.read_message().result["seen"] == [7, "hello", "3"]
    harness.stop_trial()


def test_script_runs_in_spec_directory(harness):
    (harness.code_directory / "run.sh").write_text(
        'echo kept > "$1/file"; echo "{\\"score\\": $2}"'
    )
    script = Script(("sh", "run.sh", "{trial_dir}", "{x}"))
    assert harness.prepare_job(script).capabilities.kind == "script"
    harness.launch_trial(0, {"x": 4})
    result, exited = harness.read_until_blocked_or_exited()
    assert (result.result["score"], exited.failure) == (4, None)
    assert (harness.get_trial_directory(0) / "file").read_text() == "kept\n"


def test_wait_for_messages_returns_on_timeout_or_wake_up(executor):
    wait_until(lambda: executor.wait_for_messages(0.01) == [])
    timer = threading.Timer(0.05, executor.wake_up)
    timer.start()
    started = time.monotonic()
    executor.wait_for_messages(200)
    assert time.monotonic() - started < 200
    timer.join()


def test_close_returns_after_all_descendants_exit(make_executor, tmp_path):
    with closing(make_executor()) as executor:
        harness = ExecutorHarness(executor, tmp_path)
        harness.prepare_job("train.py:execute")
        harness.launch_trial(0, {"do": SLEEP_WITH_A_CHILD})
        result = harness.read_message().result
    assert not psutil.pid_exists(result["pid"]) and not psutil.pid_exists(result["child"])


@pytest.mark.slow
class TestOnlyOnACluster:
    @pytest.fixture(autouse=True)
    def skip_unless_elastic(self, executor):
        if not executor.is_elastic:
            pytest.skip("the local pool has no other jobs and no network")

    def test_launch_without_free_resources_is_reported_lost(self, harness):
        harness.prepare_job("train.py:count")
        for index in range(3):
            harness.launch_trial(index, {}, make_thresholds(1))
            assert harness.read_message(index).waiting
        harness.launch_trial(3, {})
        exited = harness.read_message(3)
        assert exited.lost and "another job took its resources" in exited.failure.reason
        for index in range(3):
            harness.stop_trial(index)

    def test_launch_on_lost_node_is_reported_with_nodes_changed(self, harness):
        """Without `NodesChanged` the runner would retry on that node until the trial failed."""
        harness.prepare_job("train.py:count")
        harness.executor.wait_for_messages(0)
        harness.launch_trial(0, {}, node="removed")
        messages = {type(message): message for _, message in harness.executor.wait_for_messages(0)}
        assert messages[Exited].lost and NodesChanged in messages

    def test_trial_files_never_replace_reserved_files(self, harness):
        harness.prepare_job("train.py:execute")
        harness.get_trial_directory(0).mkdir(parents=True)
        (harness.get_trial_directory(0) / "params.json").write_text("runner")
        (harness.get_trial_directory(0) / "progress.csv").write_text("runner")
        harness.launch_trial(0, {"do": "os.system('cat params.json params.json > progress.csv')"})
        assert harness.read_message().failure is None
        files = {path.name: path.read_text() for path in harness.get_trial_directory(0).glob("p*")}
        assert files == {
            "params.json": "runner",
            "progress.csv": "runner",
            "progress.own.csv": "runnerrunner",
        }

    def test_checkpoints_do_not_accumulate_on_node(self, harness):
        (harness.code_directory / "saving.py").write_text(textwrap.dedent(CHECKPOINTING_CODE))
        harness.prepare_job("saving.py:train")
        harness.launch_trial(0, {})
        *results, exited = harness.read_until_blocked_or_exited()
        assert (len(results), exited.failure) == (12, None)
        assert max(message.result["unsent"] for message in results) <= 1
