"""The real engine, with simulated trials and a simulated clock.

    simulation = Simulation(spec, lambda trial, iteration: {"loss": ...}, workers=4).run()
    simulation.state.trials, simulation.journal

`run_step()` delivers one message. Between steps a test may call `kill_and_resume()`,
`interrupt_run()`, `fail_trial(index)` or `fail_trial(index, lost=True)`.
"""

import heapq
import itertools
import math

from tunecli.engine.engine import Engine
from tunecli.engine.history import History
from tunecli.engine.resources import ResourceAllocator
from tunecli.model import events
from tunecli.model.commands import (
    Exited,
    Failure,
    Kill,
    Launch,
    StopRequest,
    TrialDirective,
    WaitRequest,
)
from tunecli.model.decisions import Action
from tunecli.model.plan import TrainableCapabilities
from tunecli.model.trial import CheckpointRecord
from tunecli.runner.components import build_components
from tunecli.runner.warm_start import apply_warm_start
from tunecli.schedulers.base import EVERY_RESULT
from tunecli.spec.experiment import Experiment
from tunecli.store import journal

CLASS = TrainableCapabilities("class", can_checkpoint=True)
CHECKPOINTING_FUNCTION = TrainableCapabilities("function", can_checkpoint=True)
NON_CHECKPOINTING_FUNCTION = TrainableCapabilities("function", can_checkpoint=False)


class _Process:
    """The state of one simulated attempt."""

    def __init__(self, launch):
        self.trial = launch.trial
        self.attempt = launch.trial.attempt
        self.wait_at = launch.wait_at
        self.settings = launch.settings
        self.result = {}
        self.result_count = 0
        self.step_count = 0
        self.is_stop_requested = False


class Simulation:
    """Runs `spec` on `workers` CPUs, with `train` in place of the trainable.

    `train(trial, iteration)` returns a result, or None where a function would return. A result's
    `time_this_iter_s` (default 1) is its simulated duration. A CHECKPOINTING_FUNCTION saves every
    `save_every` iterations.
    """

    def __init__(self, spec, train, workers=1, capabilities=CLASS, seed=0, save_every=1):
        self.spec = {"run": "simulated", **spec}
        self.train = train
        self.workers = workers
        self.capabilities = capabilities
        self.seed = seed
        self.save_every = save_every
        self.now = 0.0
        self.journal = []
        #: Includes the results that were computed again after a restore.
        self.computed_result_count = 0
        self._checkpoint_results = {}
        self._sequence_numbers = itertools.count()
        self.kill_and_resume()

    def kill_and_resume(self, kept_event_count=None, retry_errored=False):
        """Kill every process, truncate the journal to `kept_event_count` events, and resume.

        The resumed run uses the current `self.spec`.
        """
        experiment = Experiment.from_json("simulated", self.spec)
        plan = experiment.build_plan(self.seed)
        components = build_components(experiment, plan, self.capabilities.can_checkpoint)
        apply_warm_start(experiment, plan, components[0])
        history = History(plan, *components)
        self.journal = self.journal[:kept_event_count]
        for line in journal.encode_events(self.journal, repr).splitlines():
            history.apply_event(journal.decode_event(line))
        self.allocator = ResourceAllocator({"": {"cpu": self.workers}})
        self.engine = Engine(
            history, self.allocator, lambda _: self.capabilities, lambda trial: (trial.id, trial.id)
        )
        self.state = history.state
        self.processes = {}
        self._queue = []
        self.engine.open(self.now, retry_errored)
        self.process_engine_output()

    def interrupt_run(self):
        """Interrupt the run, as Ctrl-C does."""
        self.engine.interrupt_run("interrupted", self.now)
        self.process_engine_output()

    def fail_trial(self, index, lost=False):
        """Make the process of trial `index` crash or, if `lost`, disappear with its node."""
        process = self.processes.pop(index)
        failure = Failure("simulated", "simulated")
        exited = Exited(index, self.now, process.attempt, failure, lost)
        self.engine.handle_message(exited, self.now)
        self.process_engine_output()

    def run(self, max_steps=1_000_000):
        """Run until the engine is closed, and return this simulation."""
        for _ in range(max_steps):
            if not self.run_step():
                return self
        raise AssertionError(f"the experiment did not finish in {max_steps} steps")

    def run_step(self):
        """Advance to the next message or deadline. Return False once the engine is closed."""
        if self.engine.is_done:
            if not self.state.closed_event:
                self.engine.close(self.now)
                self.process_engine_output()
            return False
        deadline = self.engine.get_next_deadline(self.now)
        if self._queue and self._queue[0][0] <= deadline:
            self.now, _, process, message = heapq.heappop(self._queue)
            if self.processes.get(process.trial.index) is process:
                self._deliver_message(process, message)
        else:
            assert deadline < math.inf, "deadlock: there is no pending message and no deadline"
            self.now = max(self.now, deadline)
        self.process_engine_output()
        return True

    def process_engine_output(self):
        """Start trials, journal the new events and execute the commands, as the runner does."""
        self.engine.check_deadlines(self.now)
        while self.engine.start_next_trial(self.now):
            pass
        self.journal += self.engine.history.unjournaled_events
        self.engine.history.unjournaled_events.clear()
        for command in self.engine.commands:
            self._execute_command(command)
        self.engine.commands.clear()

    def _deliver_message(self, process, message):
        if isinstance(message, dict):
            message = self._report_result(process, message)
        elif isinstance(message, Exited):
            del self.processes[message.trial]
        self.engine.handle_message(message, self.now)

    def _execute_command(self, command):
        if isinstance(command, Launch):
            self._launch_process(command)
            return
        process = self.processes[command.trial]
        if isinstance(command, StopRequest):
            process.is_stop_requested = True
        elif isinstance(command, WaitRequest):
            process.wait_at = (EVERY_RESULT,)
        elif isinstance(command, Kill):
            self._exit_process(process, failure=Failure("killed", "killed"))
        elif isinstance(command, TrialDirective):
            self._handle_directive(process, command)

    def _launch_process(self, launch):
        process = _Process(launch)
        index = launch.trial.index
        self.processes[index] = process
        if process.attempt == 1:
            self._start_iteration(process)
            return
        if launch.restore:
            point = launch.restore[0]
            checkpoint_key = (point.trial_directory_name, point.checkpoint)
            process.result_count = point.result_count
            process.result = point.result or self._checkpoint_results[checkpoint_key]
        restored = events.Restored(
            index, self.now, process.attempt, process.result_count, process.result
        )
        self._enqueue_message(process, restored)

    def _handle_directive(self, process, directive):
        process.wait_at = directive.wait_at
        # For a function, `checkpoint` only announces a pause: it saves with its own results.
        if directive.checkpoint and self.capabilities.kind == "class":
            record = self._save_checkpoint(process)
            saved = events.Saved(directive.trial, self.now, process.attempt, record)
            self._enqueue_message(process, saved)
        if directive.action is not Action.CONTINUE:
            self._exit_process(process)
        elif directive.exploit and self.capabilities.kind != "class":
            self._exit_process(process, restart=True)
        else:
            self._start_iteration(process)

    def _start_iteration(self, process):
        iteration = process.result.get("training_iteration", 0) + 1
        metrics = self.train(process.trial, iteration)
        if metrics is None:
            self._exit_process(process)
            return
        result = {
            "done": False,
            "time_this_iter_s": 1.0,
            "training_iteration": iteration,
            **metrics,
        }
        result["time_total_s"] = process.result.get("time_total_s", 0) + result["time_this_iter_s"]
        result["iterations_since_restore"] = process.step_count + 1
        self._enqueue_message(process, result, result["time_this_iter_s"])

    def _report_result(self, process, result):
        self.computed_result_count += 1
        process.result_count += 1
        process.step_count += 1
        process.result = result
        record = None
        if self._is_checkpoint_due(process):
            record = self._save_checkpoint(process)
        waiting = (
            process.is_stop_requested
            or result["done"]
            or any(threshold.is_met(result) for threshold in process.wait_at)
        )
        if not waiting:
            self._start_iteration(process)
        index = process.trial.index
        return events.Reported(index, self.now, process.attempt, result, waiting, record)

    def _is_checkpoint_due(self, process):
        interval = self.save_every
        if self.capabilities.kind == "class":
            interval = process.settings.checkpoint_freq
        if not self.capabilities.can_checkpoint or not interval:
            return False
        return process.result["training_iteration"] % interval == 0

    def _save_checkpoint(self, process):
        iteration = process.result["training_iteration"]
        record = CheckpointRecord(f"checkpoint_{iteration:06d}", iteration, process.result_count)
        self._checkpoint_results[process.trial.directory_name, record.name] = process.result
        return record

    def _exit_process(self, process, **exit_fields):
        exited = Exited(process.trial.index, self.now, process.attempt, **exit_fields)
        self._enqueue_message(process, exited)

    def _enqueue_message(self, process, message, delay_s=0.0):
        entry = (self.now + delay_s, next(self._sequence_numbers), process, message)
        heapq.heappush(self._queue, entry)
