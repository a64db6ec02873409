"""How many concurrent trials the runner sustains: the real loop, journal and result files,
over a simulated executor with nodes of 64 CPUs.

Usage: python benchmarks/runner_scale.py [CONCURRENT...]. Each size runs two waves of trials of 10
results, one a second. Lag is how long a result waits for the runner. The last row has trials that
take no time, and so shows the maximum throughput. Exits 1 unless 1,000 trials at once take at
most 1.1 times as long as they would with a runner that took no time.
"""

import heapq
import itertools
import resource
import select
import sys
import tempfile
import time
from statistics import quantiles

from tunecli.executors.base import Executor, PreparedJob
from tunecli.executors.source_collector import SourceCollector
from tunecli.executors.wakeup_pipe import WakeupPipe
from tunecli.model.commands import Exited, Launch
from tunecli.model.decisions import Action
from tunecli.model.events import Reported
from tunecli.model.plan import TrainableCapabilities
from tunecli.runner.loop import Runner
from tunecli.runner.run import RunRequest
from tunecli.spec.experiment import Experiment
from tunecli.trainable.context import TrialContext
from tunecli.trainable.results import ResultCounters

NODE_CPUS = 64
WAVES = 2
RESULT_COUNT = 10
STEP_S = 1.0


class SimulatedExecutor(Executor):
    """Has `cpus` CPUs, and reports a result of each running trial every `step_s` seconds."""

    def __init__(self, cpus, step_s):
        self.lags = []
        self._cpus = cpus
        self._step_s = step_s
        #: A heap of (due time, sequence number, trial index).
        self._due = []
        self._sequence = itertools.count()
        #: By running trial's index: its counters, and the thresholds at which it waits.
        self._counters = {}
        self._thresholds = {}
        self.wakeup_pipe = WakeupPipe()

    def get_nodes(self):
        starts = range(0, self._cpus, NODE_CPUS)
        return {f"n{start}": {"cpu": min(NODE_CPUS, self._cpus - start)} for start in starts}

    def prepare_job(self, job, review):
        return PreparedJob(TrainableCapabilities("function", can_checkpoint=False), (), {})

    def get_source(self, job):
        return SourceCollector()

    def open_job(self, job, directory, lock):
        self._job_name = job.name

    def send_command(self, job, command):
        if isinstance(command, Launch):
            index = command.trial.index
            self._counters[index] = ResultCounters(TrialContext(trial_dir=""))
            self._thresholds[index] = command.wait_at
            # Trials that start together do not stay synchronised.
            self._schedule_message(time.time() + self._step_s * (0.5 + index * 0.618 % 1), index)
        elif command.action is Action.CONTINUE:
            self._thresholds[command.trial] = command.wait_at
            self._schedule_message(time.time() + self._step_s, command.trial)
        else:
            del self._counters[command.trial]
            del self._thresholds[command.trial]
            self._schedule_message(time.time(), command.trial)

    def wait_for_messages(self, timeout_s):
        next_s = self._due[0][0] - time.time() if self._due else timeout_s
        if select.select([self.wakeup_pipe], [], [], max(0, min(timeout_s, next_s)))[0]:
            self.wakeup_pipe.clear()
        now = time.time()
        messages = []
        while self._due and self._due[0][0] <= now:
            due, _, index = heapq.heappop(self._due)
            self.lags.append(now - due)
            messages.append((self._job_name, self._build_message(index, due)))
        return messages

    def close(self):
        self.wakeup_pipe.close()

    def _schedule_message(self, due, index):
        heapq.heappush(self._due, (due, next(self._sequence), index))

    def _build_message(self, index, due):
        if index not in self._counters:
            return Exited(index, due, 1)
        counters = self._counters[index]
        result = counters.add_automatic_fields(
            {"score": index * 0.618 % 1 + counters.iteration}, self._step_s
        )
        waiting = any(threshold.is_met(result) for threshold in self._thresholds[index])
        if not waiting:
            self._schedule_message(due + self._step_s, index)
        return Reported(index, due, 1, result, waiting)


def measure_concurrency(concurrent, step_s):
    """Print the row for `concurrent` trials. Return time over ideal time, unless `step_s` is 0."""
    spec = {
        "run": "simulated:train",
        "config": {"x": {"uniform": [0, 1]}},
        "num_samples": WAVES * concurrent,
        "stop": {"training_iteration": RESULT_COUNT},
        "metric": "score",
        "mode": "max",
    }
    executor = SimulatedExecutor(concurrent, step_s)
    with tempfile.TemporaryDirectory() as directory:
        request = RunRequest(Experiment.from_json("scale", spec, directory), directory)
        started = time.perf_counter()
        cpu_started = time.process_time()
        [result] = Runner(executor).run([request]).results
        seconds = time.perf_counter() - started
        cpu = time.process_time() - cpu_started
    results = sum(trial.rows for trial in result.state.trials)
    assert results == WAVES * concurrent * RESULT_COUNT, f"{results} results were recorded"
    ratio = seconds / (WAVES * (RESULT_COUNT + 0.5) * step_s) if step_s else None
    print(
        f"{concurrent:>10,}  {step_s:6.1f}  {results / seconds:>9,.0f}  {cpu / seconds:>10.0%}  "
        f"{quantiles(executor.lags, n=100)[-1] * 1000:>10,.0f}  "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:>8}  "
        + (f"{ratio:12.2f}" if ratio else ""),
        flush=True,
    )
    return ratio


def main(*sizes):
    print("concurrent  step s  results/s  runner CPU  p99 lag ms  peak MiB  time / ideal")
    ratios = {
        size: measure_concurrency(size, STEP_S) for size in sizes or (1000, 3000, 10_000, 20_000)
    }
    measure_concurrency(min(ratios), 0)
    return ratios.get(1000, 0) > 1.1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
