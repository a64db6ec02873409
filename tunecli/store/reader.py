"""Reads the current state of an experiment without writing to its directory."""

from typing import Literal

from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.state import ExperimentState
from tunecli.store import journal, journal_filters, locks
from tunecli.store.manifest import Manifest, read_manifest
from tunecli.store.pickles import PickleStore

ResultSelection = Literal["all", "none"]


class ExperimentSnapshot:
    """The manifest and state of the experiment in `path`. `read_snapshot` creates one."""

    def __init__(
        self, path: str, results: ResultSelection, load_objects: bool, skip_damaged_results: bool
    ) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.state = create_state(self.manifest)
        #: Whether a runner holds the experiment.
        self.is_live = False
        #: The errors of the results that `skip_damaged_results` left out.
        self.journal_errors: list[TuneError] = []
        self._skip_damaged_results = skip_damaged_results
        self._line_filter = journal_filters.skip_results if results == "none" else None
        self._load_object = PickleStore(path).load_object if load_objects else None
        self._journal_offset = 0

    def read_new_events(self) -> None:
        """Update `is_live`, and apply to `state` the events journaled since the previous call."""
        self.is_live = locks.is_live(self.path)
        self._journal_offset = journal.replay_journal(
            self.path,
            self._apply_event,
            load_object=self._load_object,
            line_filter=self._line_filter,
            start_offset=self._journal_offset,
            errors=self.journal_errors if self._skip_damaged_results else None,
        )

    def _apply_event(self, event: events.Event) -> None:
        # Only a later call can read an update that the manifest did not have yet.
        if type(event) is events.Amended and self._journal_offset:
            self.manifest = replace(self.manifest, spec=event.spec)
            self.state.repeats_per_point = event.spec.get("repeats", 1)
        self.state.apply_event(event)


def create_state(manifest: Manifest) -> ExperimentState:
    """Return the state, before any event, of the experiment that `manifest` describes."""
    return ExperimentState(manifest.objectives, (), manifest.repeats, manifest.task_keys)


def read_snapshot(
    path: str,
    results: ResultSelection = "all",
    load_objects: bool = False,
    skip_damaged_results: bool = False,
) -> ExperimentSnapshot:
    """Return the current state of the experiment in the directory `path`.

    `results="none"` is much faster, but makes the trials' result counts and last results invalid.
    With `skip_damaged_results`, a damaged result goes to `journal_errors` and does not raise.
    Nothing is unpickled unless `load_objects` requests the Python objects in configs.
    """
    snapshot = ExperimentSnapshot(path, results, load_objects, skip_damaged_results)
    snapshot.read_new_events()
    return snapshot
