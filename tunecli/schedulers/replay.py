"""Replays the config schedule of a model that population-based training produced."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tunecli.model import events
from tunecli.model.decisions import CONTINUE, Action, Decision, Exploit
from tunecli.model.errors import TuneError
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial
from tunecli.schedulers.base import Population, Scheduler


class _ConfigChange(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    after_iteration: int
    config: dict[Any, Any]


class ScheduleReplay(Scheduler):
    """Restarts each trial from its own checkpoint with the next config of `schedule`.

    Args:
        schedule: Mappings with `after_iteration` and the complete `config` to use after it.
        fixed_keys: Config paths, as "a/b", that keep the trial's initial value.
    """

    needs_checkpoints = True

    def __init__(
        self, schedule: Sequence[Mapping[str, Any]] = (), fixed_keys: Sequence[str] = ()
    ) -> None:
        try:
            changes = msgspec.convert(schedule, list[_ConfigChange])
            self._fixed_keys = msgspec.convert(fixed_keys, list[str])
        except msgspec.ValidationError as error:
            raise TuneError(f"pbt_replay: invalid schedule or fixed_keys: {error}") from None
        self._changes = sorted(changes, key=lambda change: change.after_iteration)
        #: By trial index, the number of changes that were applied.
        self._applied_counts: dict[int, int] = {}

    def observe(self, event: events.TrialEvent, trial: Trial) -> None:
        if isinstance(event, events.Decided) and event.decision.exploit:
            self._applied_counts[trial.index] = event.decision.memo

    def milestone(self, trial: Trial) -> Threshold | None:
        index = self._applied_counts.get(trial.index, 0)
        if index >= len(self._changes):
            return None
        return Threshold("training_iteration", self._changes[index].after_iteration)

    def decide(self, trial: Trial, population: Population) -> Decision:
        if self._count_due_changes(trial) > self._applied_counts.get(trial.index, 0):
            return Decision(Action.PAUSE, "pbt_replay: config change")
        return CONTINUE

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        trial = next(iter(population.paused.values()))
        due_count = self._count_due_changes(trial)
        checkpoint = trial.newest_checkpoint
        if checkpoint is None or due_count <= self._applied_counts.get(trial.index, 0):
            return trial, CONTINUE
        config = self._changes[due_count - 1].config
        for key in self._fixed_keys:
            config = _copy_value(trial.config, config, key.split("/"))
        exploit = Exploit(trial.index, checkpoint.name, config)
        reason = f"pbt_replay: config {due_count + 1} of {len(self._changes) + 1}"
        return trial, Decision(Action.CONTINUE, reason, exploit=exploit, memo=due_count)

    def _count_due_changes(self, trial: Trial) -> int:
        return sum(change.after_iteration <= trial.iteration for change in self._changes)


def _copy_value(source: Any, target: Any, path: Sequence[str]) -> Any:
    """Return `target` with the value that `source` has at `path`. A list counts as one value."""
    if not (path and isinstance(source, dict) and isinstance(target, dict)):
        return source
    key = path[0]
    if key not in source:
        return target
    return target | {key: _copy_value(source[key], target.get(key), path[1:])}
