"""Specs and learning curves for the simulated clock."""

from tests.support.simulation import Simulation
from tunecli.model import events
from tunecli.model.trial import Cause

MUTATIONS = {"lr": {"uniform": [0.1, 10]}}
ITERATION_TIME_ATTR = {"time_attr": "training_iteration"}


def build_spec(scheduler, trials, iterations=9, **spec_keys):
    spec = {"metric": "score", "mode": "max", "num_samples": trials, "scheduler": scheduler}
    if iterations:
        spec["stop"] = {"training_iteration": iterations}
    return spec | spec_keys


def simulate_scheduler(scheduler, scores, iterations=9, spec=(), **simulation_options):
    """Run one trial for each score, which is a number or a function of the iteration."""

    def train(trial, iteration):
        score = scores[trial.index]
        score = score(iteration) if callable(score) else score
        return {} if score is None else {"score": score}

    full_spec = build_spec(scheduler, len(scores), iterations, **dict(spec))
    return Simulation(full_spec, train, **simulation_options).run()


def get_iteration_counts(simulation):
    return [trial.iteration for trial in simulation.state.trials]


def get_events(simulation, event_class):
    return [event for event in simulation.journal if isinstance(event, event_class)]


def get_pauses(simulation):
    """Return (trial index, iteration) for each pause, in order."""
    iterations = {}
    pauses = []
    for event in simulation.journal:
        if isinstance(event, events.Reported | events.Restored):
            iterations[event.trial] = event.result.get("training_iteration", 0)
        elif isinstance(event, events.Paused):
            pauses.append((event.trial, iterations[event.trial]))
    return pauses


def get_exploits(simulation):
    """Return (trial index, exploit) for each of the scheduler's exploits, in order."""
    return [
        (event.trial, event.decision.exploit)
        for event in get_events(simulation, events.Decided)
        if event.decision.exploit and event.cause is Cause.SCHEDULER
    ]
