"""When a paused function may continue in its process instead of being called again."""

from tunecli.model.commands import TrialDirective
from tunecli.worker.call_sites import CallSite
from tunecli.worker.randomness import streams
from tunecli.worker.session import Session, StartPoint
from tunecli.worker.unsaved_state import has_unsaved_optimizer


def suspend_function(
    session: Session, directive: TrialDirective, site: CallSite
) -> StartPoint | None:
    """If `directive` is a pause, wait at `site` for the next attempt of the trial of `session`.

    Returns that attempt's start point if the function is already in its state. After None,
    `directive` applies as usual.
    """
    if directive.exploit or not session.can_suspend(directive):
        return None
    # A new process would begin an iteration of the outer loop, not continue an inner one.
    if not streams.is_directly_in_training_loop(site):
        return None
    checkpoint_directory = session.last_checkpoint_directory
    if not checkpoint_directory or has_unsaved_optimizer(checkpoint_directory):
        return None
    config = session.assignment.config
    start = session.suspend_attempt()
    if start and start.directory == checkpoint_directory and session.assignment.config == config:
        return start
    return None
