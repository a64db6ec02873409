"""Updates the trials' result files from new events, and rebuilds them from the journal."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from tunecli.model import events, file_names
from tunecli.model.trial import Status, Trial
from tunecli.store import journal, journal_filters, paths
from tunecli.store.trial_files import TrialFiles

_logger = logging.getLogger(__name__)

#: The maximum time for which a result is in the journal but not in its trial's files.
FLUSH_DELAY_S = 0.05

_EXIT_EVENTS = (events.Finished, events.Failed, events.Paused, events.Requeued)
_RESULT_FILES = (file_names.RESULTS, file_names.PROGRESS)
#: Occurs in the first line of every result file that tunecli writes.
_SIGNATURE = b"iterations_since_restore"


class DerivedFiles:
    """The result files of all `trials` of the experiment in `directory`.

    `trials` is the state's live list. `load_object` loads the pickled values of configs.
    """

    def __init__(
        self, directory: str, trials: Sequence[Trial], load_object: Callable[[str, object], object]
    ) -> None:
        self._directory = directory
        self._trials = trials
        self._load_object = load_object
        self._open_files: dict[int, TrialFiles] = {}
        #: By trial index: a journal offset at or before the first event of that open trial.
        self._start_offsets: dict[int, int] = {}
        self._unflushed_trials: set[int] = set()
        self._ended_trials: dict[int, None] = {}
        self._failure_counts: dict[int, int] = {}
        #: Trials whose last attempt ended in a pause. A kept process runs its clean-up later.
        self._paused_trials: set[int] = set()
        #: The files of those that have since been sealed.
        self._sealed_files: dict[int, TrialFiles] = {}
        #: The time by which `flush` must be called, or None if nothing is buffered.
        self.flush_deadline: float | None = None

    def replace_trials(self, trials: Sequence[Trial]) -> None:
        """Use the live list `trials`, which has the same contents as the previous one."""
        self._trials = trials

    def apply_events(self, batch: Sequence[events.TrialEvent], offset: int) -> list[str]:
        """Update the files for `batch`, which is in the journal from byte `offset`.

        Returns a warning for each result file that a trial modified. Those files are rebuilt.
        """
        modified_names: dict[int, list[str]] = {}
        for event in batch:
            self._apply_event(event)
            event_type = type(event)
            if event_type in _EXIT_EVENTS:
                files = self._open_files[event.trial]
                names = files.find_modified_files()
                if names:
                    modified_names[event.trial] = names
                if event_type is events.Paused:
                    self._paused_trials.add(event.trial)
                files.is_trial_running = event.trial in self._paused_trials
            elif event_type is events.Started:
                self._paused_trials.discard(event.trial)
                self._open_files[event.trial].is_trial_running = True
            elif event_type is events.Created:
                self._start_offsets[event.trial] = offset
        if not modified_names:
            return []
        return self._repair_modified_files(modified_names)

    def flush(self, now: float) -> list[events.Sealed]:
        """Write the buffered results. Return a `Sealed` event at `now` for each ended trial."""
        sealed_events = []
        for index in self._ended_trials:
            files = self._open_files.pop(index)
            sealed_events.append(events.Sealed(index, now, files.close()))
            if index in self._paused_trials:
                self._sealed_files[index] = files
            self._start_offsets.pop(index, None)
        for index in self._unflushed_trials - self._ended_trials.keys():
            self._open_files[index].flush()
        self._ended_trials.clear()
        self._unflushed_trials.clear()
        self.flush_deadline = None
        return sealed_events

    def close(self) -> list[str]:
        """Complete the files of the trials that have not ended.

        Returns a warning for each result file that a paused trial's clean-up modified.
        """
        modified_names = {}
        for index in self._paused_trials:
            files = self._open_files.get(index) or self._sealed_files[index]
            if os.path.isdir(files.directory) and files.find_modified_files():
                modified_names[index] = files.find_modified_files()
        warnings = []
        if modified_names:
            warnings = self._repair_modified_files(modified_names)
        for files in self._open_files.values():
            files.close()
        return warnings

    def has_expected_sizes(self, trial: Trial, expected_sizes: tuple[int, ...]) -> bool:
        """Return whether `trial` has `params.json`, and result files of `expected_sizes`."""
        directory = f"{self._directory}/{trial.directory_name}"
        sizes: tuple[int, ...] = (0, 0)
        try:
            if trial.rows:
                sizes = tuple(os.path.getsize(f"{directory}/{name}") for name in _RESULT_FILES)
            params_size = os.path.getsize(f"{directory}/{file_names.PARAMS}")
        except FileNotFoundError:
            return False
        return sizes == expected_sizes and params_size > 0

    def rebuild_trials(self, indices: Collection[int], offset: int = 0) -> None:
        """Rewrite the files of the trials `indices` from the journal, read from byte `offset`."""
        _logger.debug("rebuilding the result files of %d trials from the journal", len(indices))
        for index in indices:
            self._failure_counts.pop(index, None)
            self._ended_trials.pop(index, None)
            for name in (*_RESULT_FILES, file_names.REWOUND, file_names.ERROR):
                with suppress(FileNotFoundError):
                    path = self._get_path(index, name)
                    if name in _RESULT_FILES and not _is_written_by_tunecli(path):
                        self._rename_user_file(index, name)
                    os.unlink(path)

        def apply_trial_event(event: events.Event) -> None:
            assert isinstance(event, events.TrialEvent)
            self._apply_event(event)

        journal.replay_journal(
            self._directory,
            apply_trial_event,
            load_object=self._load_object,
            line_filter=partial(journal_filters.select_trials, indices),
            start_offset=offset,
        )

    def _repair_modified_files(self, modified_names: dict[int, list[str]]) -> list[str]:
        """Rename and rebuild the files in `modified_names`, by trial index. Return warnings."""
        warnings = []
        for index, names in modified_names.items():
            for name in names:
                self._rename_user_file(index, name)
                warnings.append(
                    f"a trial wrote or removed {name} in its directory, where that name is "
                    "reserved by tunecli. Its results are safe, and any file that it wrote is "
                    f"now {paths.get_user_file_name(name)}"
                )
        offset = min(self._start_offsets.get(index, 0) for index in modified_names)
        self.rebuild_trials(modified_names, offset)
        for index in modified_names:
            is_running = self._trials[index].status is Status.RUNNING
            self._open_files[index].is_trial_running = is_running or index in self._paused_trials
        return warnings

    def _apply_event(self, event: events.TrialEvent) -> None:
        index = event.trial
        open_files = self._open_files
        if type(event) is events.Reported:
            open_files[index].append_result(event.result)
            self._unflushed_trials.add(index)
        elif type(event) is events.Created:
            open_files[index] = TrialFiles(f"{self._directory}/{event.folder}")
            open_files[index].create_directory(event.point.config)
        elif type(event) is events.Started:
            open_files[index].flush()  # A restarted script reads its earlier results.
        elif type(event) is events.Finished:
            open_files[index].mark_done()
            self._ended_trials[index] = None
        elif type(event) is events.Failed:
            self._failure_counts[index] = self._failure_counts.get(index, 0) + 1
            open_files[index].add_error(event.time, self._failure_counts[index], event.details)
            if event.final:
                self._ended_trials[index] = None
        elif type(event) is events.Suggested:
            open_files[index].add_config_value(event.name, event.value)
        elif type(event) is events.Restored:
            open_files[index].rewind_results(event.rows)
        elif type(event) is events.Decided and event.decision.exploit:
            open_files[index].set_config(event.decision.exploit.config)
        elif type(event) is events.Requeued and index in self._ended_trials:
            del self._ended_trials[index]
            open_files[index].mark_done(False)
        elif type(event) is events.Requeued and index not in open_files:
            trial = self._trials[index]
            open_files[index] = TrialFiles(f"{self._directory}/{trial.directory_name}")
            open_files[index].reopen_files(trial.config)
        if self.flush_deadline is None and (self._unflushed_trials or self._ended_trials):
            self.flush_deadline = event.time + FLUSH_DELAY_S

    def _get_path(self, index: int, name: str) -> str:
        return f"{self._directory}/{self._trials[index].directory_name}/{name}"

    def _rename_user_file(self, index: int, name: str) -> None:
        user_path = self._get_path(index, paths.get_user_file_name(name))
        with suppress(FileNotFoundError):
            os.replace(self._get_path(index, name), user_path)


def _is_written_by_tunecli(path: str) -> bool:
    """Judge by the first line of `path`. A line that a kill truncated counts as tunecli's."""
    with open(path, "rb") as file:
        first_line = file.readline()
    return _SIGNATURE in first_line or not first_line.endswith((b"\n", b"}"))
