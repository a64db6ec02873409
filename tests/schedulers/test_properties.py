"""Property tests with random options, learning curves and faults, on the simulated clock."""

import math
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.learning_curves import MUTATIONS, build_spec, get_exploits, get_pauses
from tests.support.simulation import CHECKPOINTING_FUNCTION, CLASS, Simulation

TIME_ATTR = {"time_attr": st.sampled_from(["training_iteration", "time_total_s"])}
HALVING_OPTIONS = {
    "max_t": st.sampled_from([3, 4.5, 9, 40]),
    "reduction_factor": st.sampled_from([1.1, 2, 3, 4, 50]),
    "stop_last_trials": st.booleans(),
}


def make_scheduler_strategy(scheduler_type, required=(), **optional):
    return st.fixed_dictionaries(
        {"type": st.just(scheduler_type), **TIME_ATTR, **dict(required)}, optional=optional
    )


SCHEDULERS = st.one_of(
    make_scheduler_strategy(
        "asha",
        {"promotion": st.booleans()},
        grace_period=st.sampled_from([0.3, 1, 2, 3]),
        brackets=st.integers(1, 5),
        **HALVING_OPTIONS,
    ),
    make_scheduler_strategy("hyperband", **HALVING_OPTIONS),
    make_scheduler_strategy(
        "median",
        {"grace_period": st.integers(0, 4), "hard_stop": st.booleans()},
        min_samples_required=st.integers(1, 20),
        min_time_slice=st.sampled_from([0, 0.1, 2]),
    ),
    make_scheduler_strategy(
        "pbt",
        {
            "hyperparam_mutations": st.just(MUTATIONS),
            "perturbation_interval": st.sampled_from([0.1, 1, 2, 3]),
            "synch": st.booleans(),
        },
        burn_in_period=st.integers(0, 5),
        quantile_fraction=st.sampled_from([0, 0.1, 0.5]),
    ),
)
TRAINABLES = st.sampled_from(
    [
        {"capabilities": CLASS},
        {"capabilities": CHECKPOINTING_FUNCTION},
        {"capabilities": CHECKPOINTING_FUNCTION, "save_every": 3},
    ]
)
CHECKPOINTING = st.fixed_dictionaries(
    {}, optional={"keep_checkpoints_num": st.just(1), "keep_checkpoints_of_best": st.just(1)}
)
SEEDS = st.integers(0, 2**16)


def make_irregular_trainable(seed):
    """Return a deterministic trainable with uneven steps, ties, gaps, NaN and early returns."""

    def train(trial, iteration):
        rng = Random(seed * 10_000 + trial.index * 100 + iteration)
        special_score = rng.choice([None, math.nan, math.inf, -math.inf, 0, 0])
        score = special_score if rng.random() < 0.2 else rng.random() * trial.config.get("lr", 1)
        result = {"time_this_iter_s": rng.choice([0.25, 1, 1, 3])}
        if rng.random() < 0.02:
            return None
        return result if score is None else result | {"score": score}

    return train


@settings(max_examples=120)
@given(
    scheduler=SCHEDULERS,
    trials=st.integers(1, 14),
    workers=st.integers(1, 6),
    trainable=TRAINABLES,
    checkpointing=CHECKPOINTING,
    retries=st.integers(0, 2),
    seed=SEEDS,
)
def test_scheduler_finishes_despite_injected_faults(
    scheduler, trials, workers, trainable, checkpointing, retries, seed
):
    spec = build_spec(scheduler, trials, max_failures=retries, **checkpointing)
    simulation = Simulation(spec, make_irregular_trainable(seed), workers, seed=seed, **trainable)
    rng = Random(seed)
    for _ in range(150):
        if not simulation.run_step():
            break
        if rng.random() < 0.08 and simulation.processes:
            simulation.fail_trial(rng.choice(list(simulation.processes)), lost=rng.random() < 0.3)
        elif rng.random() < 0.01:
            simulation.kill_and_resume(retry_errored=rng.random() < 0.5)
    simulation.run(max_steps=2000)
    assert len(simulation.state.trials) == trials
    assert all(trial.ended for trial in simulation.state.trials)
    # The engine gives this reason if the scheduler never decides on a paused trial.
    assert "not promoted" not in [trial.reason for trial in simulation.state.trials]


def get_outcome(simulation):
    trials = [(trial.iteration, trial.reason, trial.config) for trial in simulation.state.trials]
    return trials, get_pauses(simulation), get_exploits(simulation)


@settings(max_examples=120)
@given(
    scheduler=SCHEDULERS,
    trials=st.integers(2, 10),
    trainable=TRAINABLES,
    checkpointing=CHECKPOINTING,
    seed=SEEDS,
)
def test_scheduler_decisions_survive_kills_and_resumes(
    scheduler, trials, trainable, checkpointing, seed
):
    spec = build_spec(scheduler, trials, **checkpointing)
    baseline = Simulation(spec, make_irregular_trainable(seed), seed=seed, **trainable).run()
    interrupted = Simulation(spec, make_irregular_trainable(seed), seed=seed, **trainable)
    rng = Random(seed)
    for _ in range(4):
        for _ in range(rng.randint(1, len(baseline.journal) // 4)):
            event_count = len(interrupted.journal)
            interrupted.run_step()
        if rng.random() < 0.3:
            interrupted.interrupt_run()
            interrupted.run().kill_and_resume()
        else:  # The journal may lose some of the last step's events.
            interrupted.kill_and_resume(
                kept_event_count=rng.randint(event_count, len(interrupted.journal))
            )
    assert get_outcome(interrupted.run()) == get_outcome(baseline)
