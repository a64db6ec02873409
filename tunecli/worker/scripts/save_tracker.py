"""Determining the result to which each file that a script saves belongs.

A script saves a file either before it reports the result of that iteration, or after. So the
checkpoint of result N has the first kind as they were at result N, and the second kind as they were
at result N + 1. That needs a script that waits at each result. Any other script is polled, and its
checkpoint is the state that lasted for most of the time between the two results.
"""

import math
import os
import time

from tunecli.worker.scripts.checkpoint_files import (
    FileCopies,
    Listing,
    get_series,
    is_log_file,
    list_files,
)
from tunecli.worker.scripts.saves import list_open_files

POLL_INTERVAL_S = 0.02
#: Two writes within one tick of the kernel's clock get the same modification time.
_CLOCK_TICK_S = 0.005
#: A save's time shows its order only if it is this many times closer to one result than to the
#: other, and the longer distance is more than scheduling noise.
_DECISIVE_RATIO = 5
_MIN_DECISIVE_S = 0.02


class SaveTracker:
    """Follows the files in `directory`, a script's `{checkpoint_dir}`, during one attempt.

    Methods return the path of an uncommitted checkpoint, or None if nothing complete was saved.
    No file is copied, and so none is returned, before `start_copying`.
    """

    def __init__(self, directory: str) -> None:
        #: Files that a later one of their series has replaced, as `epoch_2.pt` does `epoch_1.pt`.
        self.superseded_names: set[str] = set()
        #: The absolute paths of files that were open at every result, as a log file is.
        self.log_paths: set[str] = set()
        self.is_copying = False
        self._directory = directory
        self._copies = FileCopies(directory)
        self._result_count = 0
        self._result_at = time.time()
        #: The files at the latest result, and those of them that belong to it and have no
        #: checkpoint yet.
        self._listing = list_files(directory)
        self._early_names: set[str] = set()
        #: By series: whether the script saves it before it reports the result.
        self._is_saved_first: dict[str, bool] = {}
        #: The series that were written before the first result. They may be set-up files.
        self._initial_series: set[str] = set()
        self._is_polled = False
        self._polled = _PolledStates(self._listing)

    def start_copying(self) -> None:
        """Copy from now on, starting with the files that belong to the latest result."""
        self.is_copying = True
        if self._early_names and not self._is_polled:
            self._copies.copy_files(self._select_current(self._listing))

    def observe_result(
        self, is_waiting: bool, is_saved: bool | None = None
    ) -> tuple[str | None, str | None]:
        """Return the checkpoints of the previous result and of the one that is being reported.

        Args:
            is_waiting: Whether the script is blocked at the result.
            is_saved: Whether a library has just saved this result, or None if that is unknown.
        """
        listing = list_files(self._directory)
        now = time.time()
        open_names = self._find_open_files(listing)
        changed_names = self._find_changes(listing, self._listing)
        previous_checkpoint = None
        checkpoint = None
        self._is_polled = not is_waiting
        if is_saved is None and self._is_polled:
            previous_checkpoint = self._build_polled_checkpoint(now)
        elif is_saved is None:
            self._classify_changes(changed_names, listing, now)
            previous_checkpoint = self._build_previous_checkpoint(
                listing, changed_names, open_names
            )
        self._listing = listing
        self._result_count += 1
        self._early_names = set()
        if is_waiting:
            self._mark_superseded(changed_names, listing)
            checkpoint = self._copy_early_files(changed_names, open_names, is_saved)
            if changed_names and time.time() - now < _CLOCK_TICK_S:
                time.sleep(_CLOCK_TICK_S)
        self._copies.retain_copies([listing])
        self._result_at = time.time()
        return previous_checkpoint, checkpoint

    def on_script_released(self) -> None:
        """Note that a script that waited at the latest result continues now."""
        if not self._is_polled:
            self._result_at = time.time()

    def observe_exit(self) -> str | None:
        """Return the checkpoint of the last result, once the script has exited successfully."""
        listing = list_files(self._directory)
        baseline = self._polled.checkpoint_listing if self._is_polled else self._listing
        changed_names = self._find_changes(listing, baseline)
        self._mark_superseded(changed_names, listing)
        if not (changed_names or self._early_names):
            return None
        return self._copy_and_build(listing)

    def poll_directory(self) -> None:
        """Copy the directory if it is unchanged since the last call, for a script that runs on."""
        listing = list_files(self._directory)
        polled = self._polled
        now = time.time()
        if listing.keys() != polled.listing.keys() or self._find_changes(listing, polled.listing):
            polled.start_state(listing, now)
            return
        if not polled.is_copied:
            changed_names = self._find_changes(listing, polled.checkpoint_listing)
            if changed_names and list_open_files(self._directory) - self.log_paths:
                return
            if changed_names:
                self._mark_superseded(changed_names, listing)
                self._copies.retain_copies([polled.listing, polled.longest_listing])
                polled.selection = self._select_current(polled.listing)
                self._copies.copy_files(polled.selection)
            polled.is_copied = True
        polled.extend_state(now)

    @property
    def needs_polling(self) -> bool:
        """Whether `poll_directory` must be called every `POLL_INTERVAL_S`."""
        return self.is_copying and self._is_polled

    def remove_copies(self) -> None:
        """Delete the temporary copies."""
        self._copies.remove_copies()

    def _is_log(self, name: str) -> bool:
        if is_log_file(name):
            return True
        return bool(self.log_paths) and self._get_real_path(name) in self.log_paths

    def _get_real_path(self, name: str) -> str:
        return os.path.join(os.path.realpath(self._directory), name)

    def _find_changes(self, listing: Listing, earlier: Listing) -> set[str]:
        names = {name for name, state in listing.items() if earlier.get(name) != state}
        return {name for name in names if not self._is_log(name)}

    def _find_open_files(self, listing: Listing) -> set[str]:
        """Update `log_paths`, and return the other files of `listing` that the script has open."""
        if not listing or (listing == self._listing and not self.log_paths):
            return set()
        open_paths = list_open_files(self._directory)
        if self._result_count == 0:
            self.log_paths = open_paths
        self.log_paths &= open_paths
        if not open_paths:
            return set()
        open_names = {name for name in listing if self._get_real_path(name) in open_paths}
        return {name for name in open_names if not self._is_log(name)}

    def _classify_changes(self, changed_names: set[str], listing: Listing, now: float) -> None:
        """Decide the order of each series that is written between two results for the first time.

        A series that existed at the first result is saved first, unless its time contradicts that.
        """
        if self._result_count == 0:
            self._initial_series = set(map(get_series, changed_names))
            return
        for name in changed_names:
            series = get_series(name)
            if series in self._is_saved_first:
                continue
            modified_at = listing[name].modified_ns / 1e9
            since_previous_s = modified_at - self._result_at
            until_current_s = now - modified_at
            if series in self._initial_series:
                self._is_saved_first[series] = not _is_far_longer(until_current_s, since_previous_s)
            else:
                self._is_saved_first[series] = _is_far_longer(since_previous_s, until_current_s)

    def _build_previous_checkpoint(
        self, listing: Listing, changed_names: set[str], open_names: set[str]
    ) -> str | None:
        if self._result_count == 0:
            return None
        late_names = {name for name in changed_names if not self._is_early(name)}
        # A file that was written only once, before the first result, is not a save.
        has_early_save = any(map(self._is_early, self._early_names))
        if not (late_names or has_early_save) or late_names & open_names:
            return None
        combined = {
            name: state
            for name, state in self._listing.items()
            if name in listing or self._is_early(name)
        }
        combined |= {name: listing[name] for name in late_names}
        self._mark_superseded(late_names, combined)
        return self._copy_and_build(combined)

    def _copy_early_files(
        self, changed_names: set[str], open_names: set[str], is_saved: bool | None
    ) -> str | None:
        """Copy the files of the current result. Return its checkpoint if no other file follows."""
        early_names = changed_names
        if is_saved is None and self._result_count > 1:
            early_names = set(filter(self._is_early, changed_names))
        if not early_names or is_saved is False or open_names:
            return None
        series = {get_series(name) for name in self._listing if not self._is_log(name)}
        late_series = {name for name in series if not self._is_saved_first.get(name)}
        static_series = self._initial_series - self._is_saved_first.keys()
        if self.is_copying and (
            is_saved or (self._result_count > 1 and late_series <= static_series)
        ):
            return self._copy_and_build(self._listing)
        if is_saved:
            self._is_saved_first |= dict.fromkeys(map(get_series, early_names), True)
        self._early_names = early_names
        if self.is_copying:
            self.start_copying()
        return None

    def _is_early(self, name: str) -> bool:
        return self._is_saved_first.get(get_series(name), False)

    def _build_polled_checkpoint(self, now: float) -> str | None:
        polled = self._polled
        listing = polled.longest_listing
        checkpoint = None
        if polled.longest_duration_s >= (now - self._result_at) / 2:
            changed_names = self._find_changes(listing, polled.checkpoint_listing)
            times = [listing[name].modified_ns / 1e9 for name in changed_names]
            # Older files are from the set-up, or from an iteration whose state was missed.
            if max(times, default=0) > polled.earliest_save_at:
                checkpoint = self._copies.build_checkpoint(polled.longest_selection)
                polled.checkpoint_listing = listing
        polled.start_interval(now, (self._result_at + now) / 2)
        return checkpoint

    def _mark_superseded(self, changed_names: set[str], listing: Listing) -> None:
        changed_series = set(map(get_series, changed_names))
        self.superseded_names -= changed_names
        if not changed_series:
            return
        earliest_ns = min(listing[name].modified_ns for name in changed_names)
        for name in listing.keys() - changed_names - self.superseded_names:
            if get_series(name) in changed_series and listing[name].modified_ns <= earliest_ns:
                self.superseded_names.add(name)

    def _select_current(self, listing: Listing) -> Listing:
        return {name: state for name, state in listing.items() if name not in self.superseded_names}

    def _copy_and_build(self, listing: Listing) -> str | None:
        if not self.is_copying:
            return None
        current = self._select_current(listing)
        self._copies.copy_files(current)
        return self._copies.build_checkpoint(current)


class _PolledStates:
    """The state of the directory that has lasted longest since the latest result."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.is_copied = False
        #: The files of `listing` and of `longest_listing` that are not superseded.
        self.selection: Listing = {}
        self.longest_selection: Listing = {}
        #: The state of the latest checkpoint.
        self.checkpoint_listing = listing
        self.longest_listing: Listing = {}
        self.longest_duration_s = -math.inf
        self.earliest_save_at = 0.0
        self._started_at = 0.0

    def start_interval(self, now: float, earliest_save_at: float) -> None:
        self.earliest_save_at = earliest_save_at
        self.longest_listing = {}
        self.longest_duration_s = -math.inf
        self.start_state(self.listing, now)

    def start_state(self, listing: Listing, now: float) -> None:
        self.listing = listing
        self.is_copied = False
        self._started_at = now

    def extend_state(self, now: float) -> None:
        if now - self._started_at > self.longest_duration_s:
            self.longest_duration_s = now - self._started_at
            self.longest_listing = self.listing
            self.longest_selection = self.selection


def _is_far_longer(duration_s: float, other_s: float) -> bool:
    return duration_s > max(_MIN_DECISIVE_S, _DECISIVE_RATIO * other_s)
