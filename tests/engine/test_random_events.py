"""The engine under random events, with its invariants checked after each one."""

from collections import Counter
from random import Random

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulation import (
    CHECKPOINTING_FUNCTION,
    CLASS,
    NON_CHECKPOINTING_FUNCTION,
    Simulation,
)
from tunecli.engine.history import History
from tunecli.model import events
from tunecli.model.commands import Exited, Failure
from tunecli.model.decisions import CONTINUE, Action, Decision, Exploit
from tunecli.model.trial import Cause, CheckpointRecord, Status
from tunecli.runner.components import build_components
from tunecli.schedulers.base import EVERY_RESULT, Scheduler
from tunecli.spec.experiment import Experiment

ITERATIONS = 6


class RandomScheduler(Scheduler):
    """Makes every kind of decision at random, and counts the results that it observes."""

    def begin(self, plan):
        self.seed = plan.seed
        self.observation_counts = Counter()
        self.event_count = 0

    def observe(self, event, trial):
        self.event_count += 1
        if isinstance(event, events.Reported):
            self.observation_counts[trial.index, event.result["training_iteration"]] += 1

    def milestone(self, trial):
        return EVERY_RESULT if trial.index % 4 else None

    def decide(self, trial, population):
        rng = Random(self.seed + self.event_count)
        action = rng.choices(list(Action), [10, 5, 1])[0]
        if action is not Action.STOP:
            exploit = self.choose_exploit(trial, population, rng)
            if exploit:
                return Decision(action, exploit=exploit)
        return Decision(action, checkpoint=rng.random() < 0.3)

    def review(self, population):
        rng = Random(self.seed + self.event_count)
        trial = rng.choice(list(population.paused.values()))
        exploit = self.choose_exploit(trial, population, rng)
        if exploit:
            return trial, Decision(Action.CONTINUE, exploit=exploit)
        return rng.choice([None, (trial, Decision(Action.STOP)), *[(trial, CONTINUE)] * 5])

    def choose_exploit(self, trial, population, rng):
        source = rng.choice(population.trials)
        if source is not trial and source.checkpoints and rng.random() < 0.3:
            return Exploit(source.index, source.newest_checkpoint.name, {"x": rng.random()})
        return None


def compute_result(trial, iteration):
    rng = Random(trial.index * 100 + iteration)
    if trial.index % 5 == 4 and iteration > 3:
        return None
    return {"score": rng.random(), "time_this_iter_s": rng.choice([0.5, 1, 2])}


SPECS = st.fixed_dictionaries(
    {
        "num_samples": st.integers(1, 7),
        "scheduler": st.sampled_from([RandomScheduler, RandomScheduler, "fifo"]),
        "max_failures": st.sampled_from([0, 2, -1]),
    },
    optional={
        "repeats": st.just(2),
        "iteration_budget": st.integers(1, 30),
        "time_budget_s": st.integers(1, 25),
        "trial_timeout_s": st.just(7),
        "max_concurrent_trials": st.integers(1, 3),
        "checkpoint_freq": st.integers(1, 3),
        "checkpoint_at_end": st.just(True),
        "export_formats": st.just(["model"]),
        "keep_checkpoints_num": st.integers(1, 2),
        "keep_checkpoints_of_best": st.just(1),
    },
).filter(lambda spec: not (spec["max_failures"] < 0 and "trial_timeout_s" in spec))


class FaultInjector:
    """Each public method injects one fault between two messages."""

    def __init__(self, simulation, rng):
        self.simulation = simulation
        self.rng = rng

    def fail_trial(self):
        if self.simulation.processes:
            self.simulation.fail_trial(self.rng.choice(list(self.simulation.processes)))

    def lose_node(self):
        simulation = self.simulation
        simulation.allocator.set_nodes({})
        simulation.allocator.elastic = True
        failures = [trial.failures for trial in simulation.state.trials]
        has_timeout = "trial_timeout_s" in simulation.spec
        for index in list(simulation.processes):
            simulation.fail_trial(index, lost=True)
        assert has_timeout or failures == [
            trial.failures for trial in simulation.state.trials[: len(failures)]
        ]
        simulation.allocator.set_nodes({f"node{self.rng.random()}": {"cpu": simulation.workers}})
        simulation.process_engine_output()

    def send_stale_messages(self):
        simulation = self.simulation
        trial = self.rng.choice(simulation.state.trials)
        stale_attempt = trial.attempt - (trial.status is Status.RUNNING)
        common_fields = (trial.index, simulation.now, stale_attempt)
        for message in (
            events.Restored(*common_fields, 0, {}),
            events.Reported(*common_fields, {"training_iteration": 99}, waiting=True),
            events.Saved(*common_fields, CheckpointRecord("late", 99, 99)),
            Exited(*common_fields, Failure("late", "late")),
        ):
            simulation.engine.handle_message(message, simulation.now)
        assert not simulation.engine.history.unjournaled_events
        assert not simulation.engine.commands

    def interrupt_run(self):
        simulation = self.simulation
        event_count = len(simulation.journal)
        simulation.interrupt_run()
        while simulation.run_step():
            check_invariants(simulation)
        assert not simulation.state.trials_by_status[Status.RUNNING]
        new_events = simulation.journal[event_count:]
        assert not any(isinstance(event, events.Started) for event in new_events)
        simulation.kill_and_resume()

    def kill_runner(self):
        check_replay(self.simulation)
        self.simulation.kill_and_resume(retry_errored=self.rng.random() < 0.3)

    def truncate_journal(self):
        event_count = max(0, len(self.simulation.journal) - self.rng.randint(1, 12))
        self.simulation.kill_and_resume(kept_event_count=event_count)

    def raise_budgets(self):
        spec = self.simulation.spec
        for budget in spec.keys() & {"iteration_budget", "time_budget_s"}:
            spec[budget] += 5
        self.simulation.kill_and_resume()


FAULTS = [name for name in vars(FaultInjector) if not name.startswith("_")]


def is_complete(trial):
    return trial.status is Status.TERMINATED and trial.cause is not Cause.BUDGET


def check_invariants(simulation):
    spec = simulation.spec
    state = simulation.state
    engine = simulation.engine
    running = state.trials_by_status[Status.RUNNING].keys()
    assert running == engine.attempts.keys() == simulation.processes.keys()
    assert len(running) <= min(simulation.workers, spec.get("max_concurrent_trials", 99))
    assert simulation.allocator.get_usage()["cpu"][0] == len(running)
    assert state.iteration_count <= spec.get("iteration_budget", 10**6)
    assert len({trial.seed for trial in state.trials}) == len(state.trials)
    pins = [
        trial.inherited_checkpoint
        for trial in state.trials
        if trial.inherited_checkpoint and not is_complete(trial)
    ]
    for pin in pins:
        assert pin.checkpoint in state.trials[pin.source_trial].checkpoints
    for trial in state.trials:
        assert trial.rows == trial.iteration <= ITERATIONS
        assert spec["max_failures"] < 0 or trial.failures <= spec["max_failures"] + 1
        assert trial.status is not Status.PAUSED or trial.restorable
        pinned = sum(pin.source_trial == trial.index for pin in pins)
        assert len(trial.checkpoints) <= spec.get("keep_checkpoints_num", 99) + 1 + pinned
    scheduler = engine.history.scheduler
    if isinstance(scheduler, RandomScheduler):
        assert set(scheduler.observation_counts.values()) <= {1}
        assert len(scheduler.observation_counts) == state.iteration_count


def check_replay(simulation):
    experiment = Experiment.from_json("replayed", simulation.spec)
    plan = experiment.build_plan(simulation.seed)
    history = History(plan, *build_components(experiment, plan, True))
    for event in simulation.journal:
        history.apply_event(event)
    assert msgspec.to_builtins(history.state.trials) == msgspec.to_builtins(simulation.state.trials)


def check_final_state(simulation):
    spec = simulation.spec
    state = simulation.state
    assert state.closed_event.finished
    assert all(trial.ended or not trial.attempt for trial in state.trials)
    if not state.closed_event.reason:
        assert len(state.trials) == spec["num_samples"] * spec.get("repeats", 1)
        assert all(trial.ended for trial in state.trials)
    for trial in state.trials_by_status[Status.TERMINATED].values():
        assert trial.cause is not Cause.RULE or trial.iteration == ITERATIONS
        assert trial.cause is not Cause.DONE or (trial.index % 5, trial.iteration) == (4, 3)
        if trial.cause is Cause.BUDGET and not state.closed_event.reason:
            # The last iterations were reserved for trials that ended without using them.
            assert spec["iteration_budget"] - state.iteration_count < simulation.workers


@settings(max_examples=250)
@given(
    spec=SPECS,
    workers=st.integers(1, 4),
    capabilities=st.sampled_from([CLASS, CHECKPOINTING_FUNCTION, NON_CHECKPOINTING_FUNCTION]),
    faults=st.lists(st.tuples(st.integers(0, 15), st.sampled_from(FAULTS)), max_size=8),
    seed=st.integers(0, 2**16),
)
def test_engine_invariants_hold_under_random_faults(spec, workers, capabilities, faults, seed):
    spec = spec | {"stop": {"training_iteration": ITERATIONS}, "metric": "score", "mode": "max"}
    simulation = Simulation(
        spec, compute_result, workers, capabilities, seed, save_every=1 + seed % 2
    )
    injector = FaultInjector(simulation, Random(seed))
    for step_count, fault in [*faults, (2000, None)]:
        for _ in range(step_count):
            if not simulation.run_step():
                break
            check_invariants(simulation)
        if fault:
            getattr(injector, fault)()
            check_invariants(simulation)
    assert not simulation.run_step(), "the experiment does not finish"
    check_final_state(simulation)
    check_replay(simulation)
