"""Matching the `checkpoint_dir` blocks of a function with the results whose weights they hold."""

import os
import time

from msgspec import Struct

from tunecli.model.commands import TrialDirective
from tunecli.store import checkpoints
from tunecli.store.file_tree import remove_tree
from tunecli.trainable.checkpoint import Checkpoint
from tunecli.worker.call_sites import CallSite, is_later_in_source, precedes_loop_of
from tunecli.worker.randomness import streams
from tunecli.worker.session import Session

#: A block that precedes `report` in the source may hold the previous result's weights instead, if
#: the time after it is at least this long and this many times the time before it.
_SUSPECT_DELAY_S = 1.0
_SUSPECT_DELAY_RATIO = 100


class PendingCheckpoint(Struct, eq=False):
    """An uncommitted directory, shared by consecutive blocks that have the same `step`."""

    directory: str
    step: int | None
    #: The call site of its first block.
    site: CallSite
    #: Whether `site` follows the previous `report` in the source; None if that is unknown.
    follows_report: bool | None
    started_at: float
    ended_at: float = 0.0
    block_count: int = 0
    is_open: bool = False
    #: `report` was called inside one of its blocks.
    encloses_report: bool = False
    #: Its result is a guess, so retention must not delete it.
    is_uncertain: bool = False
    #: The state when its last block ended. The commit may come an iteration later.
    random_state: checkpoints.RandomState | None = None


class CheckpointBlocks:
    """Commits each block's files with the result before it or the result after it.

    Source order decides: a block that follows `report` in the loop's body belongs to that report.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pending: list[PendingCheckpoint] = []
        self._report_site: CallSite | None = None
        self._reported_at = time.perf_counter()
        #: The largest block count of a checkpoint that followed its result, by its first site.
        self._block_counts: dict[CallSite, int] = {}
        #: Sites at which a block came before the attempt's first result.
        self._leading_sites: set[CallSite] = set()
        #: The steps of checkpoints that are committed with the latest result, and their paths.
        self._committed: dict[int | None, str] = {}
        self._committed_sites: set[CallSite] = set()
        self._attached: PendingCheckpoint | None = None

    def is_empty(self) -> bool:
        """Return whether every checkpoint has been committed or deleted."""
        return not self._pending

    def open_block(self, step: int | None, site: CallSite) -> PendingCheckpoint:
        """Return the checkpoint into which a block with `step` at `site` writes."""
        self._session.check_experiment_directory()
        follows_report: bool | None = False
        if self._report_site is None:
            self._leading_sites.add(site)
        else:
            follows_report = is_later_in_source(site, self._report_site)
        latest = self._pending[-1] if self._pending else None
        if not (latest and latest.step == step and latest.follows_report == follows_report):
            # Of several steps between two results, only the first and the last can have a score.
            is_superseded = len(self._pending) > 1 or not follows_report
            if latest and latest.site == site and is_superseded and not latest.encloses_report:
                self._delete_checkpoint(latest)
            directory = checkpoints.create_partial_checkpoint(self._session.assignment.trial_dir)
            latest = PendingCheckpoint(directory, step, site, follows_report, time.perf_counter())
            self._pending.append(latest)
        latest.is_open = True
        return latest

    def abort_block(self, pending: PendingCheckpoint) -> None:
        """Delete a checkpoint whose block raised, since its files may be incomplete."""
        if pending in self._pending:
            self._delete_checkpoint(pending)

    def close_block(
        self, pending: PendingCheckpoint, can_commit: bool, wait: bool
    ) -> TrialDirective | None:
        """If `can_commit`, commit `pending` if it is known to be complete and to follow its result.

        With `wait`, such a commit waits for the runner's directive and returns it.
        """
        pending.is_open = False
        pending.block_count += 1
        if pending.follows_report is not False:
            pending.random_state = streams.capture_streams()
        pending.ended_at = time.perf_counter()
        expected_count = self._block_counts.get(pending.site)
        if not can_commit or expected_count is None or pending.block_count < expected_count:
            return None
        if pending.site in self._committed_sites or pending is not self._pending[0]:
            return None
        return self._commit_checkpoint(pending, wait)

    def resolve_for_result(self, site: CallSite | None) -> PendingCheckpoint | None:
        """Commit what belongs to the previous result; return what belongs to the one at `site`.

        A `site` of None stands for the function's return value.
        """
        attached = None
        for pending in self._pending.copy():
            if pending.is_open:
                pending.encloses_report = True
                pending.follows_report = True
            elif self._is_untrained(pending, site):
                self._delete_checkpoint(pending)
            elif not self._belongs_to_previous(pending, site):
                if attached:
                    self._delete_checkpoint(attached)
                attached = pending
            elif pending.site in self._committed_sites:
                self._delete_checkpoint(pending)  # A later step, which no result has measured.
            else:
                self._commit_checkpoint(pending)
        if attached:
            self._pending.remove(attached)
        self._attached = attached
        return attached

    def record_result(self, site: CallSite | None) -> None:
        """Record that the result at `site` has been sent."""
        self._report_site = site
        self._reported_at = time.perf_counter()
        self._committed = {}
        self._committed_sites = set()
        if self._attached and self._attached.step is not None:
            self._committed[self._attached.step] = self._session.last_checkpoint_directory

    def save_previous(self) -> None:
        """Commit what is known to belong to the latest result, and delete the rest."""
        for pending in self._pending.copy():
            is_previous = pending.follows_report
            if is_previous and not pending.is_open and pending.site not in self._committed_sites:
                self._commit_checkpoint(pending)
            else:
                self._delete_checkpoint(pending)

    def save_remaining(self) -> None:
        """Commit every complete checkpoint with the latest result, as no other result follows."""
        for pending in self._pending.copy():
            if not pending.is_open and self._session.result_count:
                pending.is_uncertain = pending.site in self._committed_sites
                self._commit_checkpoint(pending)

    def move_remaining(self, name: str) -> bool:
        """Move the newest pending directory to `name` in the trial's; return whether one exists."""
        destination = os.path.join(self._session.assignment.trial_dir, name)
        if not self._pending or os.path.lexists(destination):
            return False
        os.rename(self._pending.pop().directory, destination)
        return True

    def delete_remaining(self) -> None:
        """Delete every uncommitted checkpoint."""
        for pending in self._pending.copy():
            self._delete_checkpoint(pending)

    def _is_untrained(self, pending: PendingCheckpoint, site: CallSite | None) -> bool:
        """Return whether `pending` holds the initial weights, which no result has measured."""
        if self._report_site is not None or pending.step != 0 or site is None:
            return False
        return precedes_loop_of(pending.site, site)

    def _belongs_to_previous(self, pending: PendingCheckpoint, site: CallSite | None) -> bool:
        if self._report_site is None:
            return False
        if pending.encloses_report or pending.site in self._block_counts:
            return True
        if site is None:
            return pending.step is not None and pending.step in self._committed
        time_before_s = pending.started_at - self._reported_at
        time_after_s = time.perf_counter() - pending.ended_at
        follows_next = is_later_in_source(pending.site, site)
        if follows_next is None:
            if pending.site in self._leading_sites:
                return False
            self._mark_uncertain(pending)
            return time_before_s < time_after_s
        suspect_delay_s = max(_SUSPECT_DELAY_S, _SUSPECT_DELAY_RATIO * time_before_s)
        if not follows_next and time_after_s > suspect_delay_s:
            self._mark_uncertain(pending)
        return follows_next

    def _mark_uncertain(self, pending: PendingCheckpoint) -> None:
        pending.is_uncertain = True
        self._session.send_note(
            "cannot determine whether a checkpoint_dir block holds the weights of the result "
            "before it or after it, so keep_checkpoints_num does not delete its checkpoints. "
            "Pass the checkpoint with its metrics: report(metrics, checkpoint=...)"
        )

    def _commit_checkpoint(
        self, pending: PendingCheckpoint, wait: bool = False
    ) -> TrialDirective | None:
        if self._session.is_suspended:  # From a `finally` block, after the pause was recorded.
            self._delete_checkpoint(pending)
            return None
        self._pending.remove(pending)
        if not pending.is_uncertain:
            count = max(pending.block_count, self._block_counts.get(pending.site, 0))
            self._block_counts[pending.site] = count
        earlier_directory = self._committed.get(pending.step)
        directory = pending.directory
        if earlier_directory and os.path.isdir(
            earlier_directory
        ):  # A committed checkpoint never changes.
            directory = checkpoints.create_partial_checkpoint(self._session.assignment.trial_dir)
            Checkpoint(earlier_directory).to_directory(directory)
            Checkpoint(pending.directory).to_directory(directory)
            remove_tree(pending.directory)
        directive = self._session.save_checkpoint(
            lambda: (directory, None), pending.is_uncertain, wait, pending.random_state
        )
        self._committed[pending.step] = self._session.last_checkpoint_directory
        self._committed_sites.add(pending.site)
        return directive

    def _delete_checkpoint(self, pending: PendingCheckpoint) -> None:
        self._pending.remove(pending)
        remove_tree(pending.directory)
