"""The phases of an attempt, and the transitions between them."""

from enum import Enum, auto


class Phase(Enum):
    """Names what the engine expects an attempt's process to do next."""

    #: The trial is training.
    RUNNING = auto()
    #: An interrupt or a budget requested a stop, which takes effect at a later result.
    STOP_REQUESTED = auto()
    #: The trial was directed to pause or to stop early. It may still save a checkpoint or export.
    EXITING = auto()
    #: The trial reached its full length, and has `finish_timeout_s` to run its remaining code.
    FINISHING = auto()
    #: The trial was sent SIGTERM or SIGKILL. It can handle SIGTERM, and still report results.
    SIGNALLED = auto()
    #: As EXITING and FINISHING, but the exit may be due to a signal that the engine sent.
    SIGNALLED_EXITING = auto()
    SIGNALLED_FINISHING = auto()
    #: `finish_timeout_s` expired. The trial is killed, and still counts as TERMINATED.
    FINISH_TIMED_OUT = auto()
    #: The engine has failed the attempt, however the process exits.
    FAILING = auto()
    #: As FAILING, after the trial was directed to exit.
    FAILING_EXITING = auto()
    EXITED = auto()


class Trigger(Enum):
    """Names what can change an attempt's phase."""

    #: The trial is directed to continue.
    CONTINUE = auto()
    #: The trial is directed to pause or to stop early.
    STOP = auto()
    #: The trial is directed to stop at its full length, or its trainable returns.
    FINISH = auto()
    #: The run is interrupted, or a budget is exhausted.
    REQUEST_STOP = auto()
    #: SIGTERM or SIGKILL is sent.
    SIGNAL = auto()
    #: `trial_timeout_s` expires, or a class never reports a stop key.
    FAIL = auto()
    #: `finish_timeout_s` expires.
    FINISH_TIMEOUT = auto()
    #: The process and its descendants have exited.
    EXIT = auto()


#: For each phase, the triggers that can occur in it and the phase that each leads to. The three
#: finishing phases allow directives, because a thread or a child process can still report results
#: after the trainable has returned.
TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    Phase.RUNNING: {
        Trigger.CONTINUE: Phase.RUNNING,
        Trigger.STOP: Phase.EXITING,
        Trigger.FINISH: Phase.FINISHING,
        Trigger.REQUEST_STOP: Phase.STOP_REQUESTED,
        Trigger.FAIL: Phase.FAILING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.STOP_REQUESTED: {
        Trigger.CONTINUE: Phase.STOP_REQUESTED,
        Trigger.STOP: Phase.EXITING,
        Trigger.FINISH: Phase.FINISHING,
        Trigger.SIGNAL: Phase.SIGNALLED,
        Trigger.FAIL: Phase.FAILING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.EXITING: {
        Trigger.REQUEST_STOP: Phase.EXITING,
        Trigger.SIGNAL: Phase.SIGNALLED_EXITING,
        Trigger.FAIL: Phase.FAILING_EXITING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.FINISHING: {
        Trigger.CONTINUE: Phase.FINISHING,
        Trigger.STOP: Phase.FINISHING,
        Trigger.FINISH: Phase.FINISHING,
        Trigger.REQUEST_STOP: Phase.FINISHING,
        Trigger.SIGNAL: Phase.SIGNALLED_FINISHING,
        Trigger.FINISH_TIMEOUT: Phase.FINISH_TIMED_OUT,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.SIGNALLED: {
        Trigger.CONTINUE: Phase.SIGNALLED,
        Trigger.STOP: Phase.SIGNALLED_EXITING,
        Trigger.FINISH: Phase.SIGNALLED_FINISHING,
        Trigger.SIGNAL: Phase.SIGNALLED,
        Trigger.FAIL: Phase.FAILING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.SIGNALLED_EXITING: {
        Trigger.SIGNAL: Phase.SIGNALLED_EXITING,
        Trigger.FAIL: Phase.FAILING_EXITING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.SIGNALLED_FINISHING: {
        Trigger.CONTINUE: Phase.SIGNALLED_FINISHING,
        Trigger.STOP: Phase.SIGNALLED_FINISHING,
        Trigger.FINISH: Phase.SIGNALLED_FINISHING,
        Trigger.SIGNAL: Phase.SIGNALLED_FINISHING,
        Trigger.FINISH_TIMEOUT: Phase.FINISH_TIMED_OUT,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.FINISH_TIMED_OUT: {
        Trigger.CONTINUE: Phase.FINISH_TIMED_OUT,
        Trigger.STOP: Phase.FINISH_TIMED_OUT,
        Trigger.FINISH: Phase.FINISH_TIMED_OUT,
        Trigger.REQUEST_STOP: Phase.FINISH_TIMED_OUT,
        Trigger.SIGNAL: Phase.FINISH_TIMED_OUT,
        Trigger.FINISH_TIMEOUT: Phase.FINISH_TIMED_OUT,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.FAILING: {
        Trigger.STOP: Phase.FAILING_EXITING,
        Trigger.REQUEST_STOP: Phase.FAILING,
        Trigger.SIGNAL: Phase.FAILING,
        Trigger.FAIL: Phase.FAILING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.FAILING_EXITING: {
        Trigger.REQUEST_STOP: Phase.FAILING_EXITING,
        Trigger.SIGNAL: Phase.FAILING_EXITING,
        Trigger.FAIL: Phase.FAILING_EXITING,
        Trigger.EXIT: Phase.EXITED,
    },
    Phase.EXITED: {},
}

#: The phases in which the trial has not returned, and has not been directed to exit.
TRAINING_PHASES = frozenset({Phase.RUNNING, Phase.STOP_REQUESTED, Phase.SIGNALLED, Phase.FAILING})


class InvalidTransitionError(RuntimeError):
    """Raised for a trigger that cannot occur in the current phase. It indicates a bug."""


class PhaseMachine:
    """Holds the phase of one attempt, which `label` identifies in errors."""

    def __init__(self, label: str) -> None:
        self.phase = Phase.RUNNING
        self._label = label
        #: Each trigger that changed the phase, with the new phase.
        self._history: list[tuple[Trigger, Phase]] = []

    def apply_trigger(self, trigger: Trigger) -> None:
        """Move to the phase that `TRANSITIONS` gives for `trigger`.

        Raises:
            InvalidTransitionError: There is none. The message lists the earlier transitions.
        """
        next_phase = TRANSITIONS[self.phase].get(trigger)
        if next_phase is None:
            steps = "".join(f" -{past.name}-> {phase.name}" for past, phase in self._history)
            raise InvalidTransitionError(
                f"{self._label}: {trigger.name} cannot occur in the phase {self.phase.name}. "
                f"History: {Phase.RUNNING.name}{steps}"
            )
        if next_phase is not self.phase:
            self._history.append((trigger, next_phase))
            self.phase = next_phase
