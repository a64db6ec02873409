"""Reconstructs the sequence of configs that trained each trial's model under PBT."""

from msgspec.structs import replace

from tunecli.analysis.records import ObjectLoader, SchedulePhase
from tunecli.model import events
from tunecli.model.state import ExperimentState
from tunecli.store import journal

Schedule = tuple[SchedulePhase, ...]


def read_schedules(directory: str, load_object: ObjectLoader = None) -> dict[int, Schedule]:
    """Return the schedule of each trial of the experiment in `directory`, by trial index.

    A trial that exploits a checkpoint inherits the phases that led to that checkpoint.
    `load_object` loads the pickled objects in configs, as for `journal.replay_journal`.
    """
    state = ExperimentState()
    # The `last` of the final phase is not updated here. `_end_schedule` sets it.
    schedules: dict[int, Schedule] = {}
    # The keys are a trial index and a checkpoint name.
    checkpoint_schedules: dict[tuple[int, str], Schedule] = {}

    def apply_event(event: events.Event) -> None:
        state.apply_event(event)
        if not isinstance(event, events.TrialEvent):
            return
        trial = state.trials[event.trial]
        is_restart = isinstance(event, events.Restored) and not event.rows
        if isinstance(event, events.Created) or is_restart:
            schedules[trial.index] = (SchedulePhase(trial.id, trial.config, first=1, last=0),)
        elif isinstance(event, events.Reported | events.Saved) and event.checkpoint:
            schedule = _end_schedule(schedules[trial.index], event.checkpoint.iteration)
            checkpoint_schedules[trial.index, event.checkpoint.name] = schedule
        elif isinstance(event, events.Decided) and event.decision.exploit:
            exploit = event.decision.exploit
            inherited = checkpoint_schedules.get((exploit.donor, exploit.checkpoint), ())
            phase = SchedulePhase(
                trial.id, exploit.config, first=trial.iteration + 1, last=trial.iteration
            )
            schedules[trial.index] = (*inherited, phase)

    # The errors are discarded because `read_journaled_experiment` reports damaged results.
    journal.replay_journal(directory, apply_event, load_object=load_object, errors=[])
    for trial in state.trials:
        phases = _end_schedule(schedules[trial.index], trial.iteration)
        schedules[trial.index] = tuple(phase for phase in phases if phase.last >= phase.first)
    return schedules


def _end_schedule(schedule: Schedule, iteration: int) -> Schedule:
    """Return a copy of `schedule` whose final phase ends at `iteration`."""
    *earlier_phases, final_phase = schedule
    return (*earlier_phases, replace(final_phase, last=iteration))
