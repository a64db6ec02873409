"""The decisions that a scheduler can return."""

from enum import StrEnum
from typing import Any

from msgspec import Struct


class Action(StrEnum):
    """Names what a trial does next."""

    CONTINUE = "continue"
    PAUSE = "pause"
    STOP = "stop"


class Exploit(Struct, frozen=True):
    """Continues a trial from another trial's checkpoint. The trial keeps its iteration counters.

    Args:
        donor: The index of the source trial.
        checkpoint: The name of a checkpoint of the source trial.
        config: The config with which the trial continues.
    """

    donor: int
    checkpoint: str
    config: dict[Any, Any]


class Decision(Struct, frozen=True, omit_defaults=True):
    """Specifies what a trial does next.

    Args:
        action: Whether the trial continues, pauses or stops.
        reason: A few words for the status table, such as "asha: bottom 75% at 4".
        checkpoint: Save a checkpoint now, if the trainable can save on request.
        exploit: A checkpoint of another trial and a new config to continue from.
        memo: JSON that `observe` receives in the `Decided` event, also on a resume.
        complete: With STOP, the trial has reached its full length and is not being pruned.
    """

    action: Action
    reason: str = ""
    checkpoint: bool = False
    exploit: Exploit | None = None
    memo: Any = None
    complete: bool = False


CONTINUE = Decision(Action.CONTINUE)
#: The decision for a trainable that has returned or reported `done`.
DONE = Decision(Action.STOP, "done", complete=True)
#: The decision for an Optuna objective that has raised `TrialPruned`.
SELF_PRUNED = Decision(Action.STOP, "pruned by the objective")
#: True in the last result of such an objective.
SELF_PRUNED_KEY = "optuna_pruned"
