"""The output of `tunecli run --dry-run`. No user code is imported, and nothing is written."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from tunecli.display.tables import escape_markdown, print_json, print_records
from tunecli.model.events import Created
from tunecli.model.keys import ABSENT, flatten_dict, get_nested
from tunecli.model.serialization import escape_control_characters, escape_multiline_text
from tunecli.model.trial import Point, format_trial_id
from tunecli.runner import components
from tunecli.runner.warm_start import apply_warm_start
from tunecli.searchers.random_search import RandomSearch
from tunecli.spec.diagnostics import map_collecting_errors
from tunecli.spec.experiment import Experiment

MAX_LISTED = 1_000

#: A trial's point and its repeat index.
type PlannedTrial = tuple[Point, int]


class Preview:
    """The trials that `experiment` would run, as far as they are known before any result."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        upload_url = experiment.spec.get("upload_dir")
        if upload_url:
            from tunecli.store.remote.filesystem import check_url

            check_url(upload_url)
        self._plan = experiment.build_plan(experiment.spec.get("seed", 0))
        self._searcher, scheduler = components.build_preview_components(experiment, self._plan)
        has_user_searcher = bool(components.get_user_class_reference(experiment, "search_alg"))
        self._is_adaptive = self._searcher.is_adaptive or has_user_searcher
        self.notes = [
            *experiment.notes,
            *self._searcher.get_ignored_option_warnings(),
            *scheduler.get_ignored_option_warnings(),
        ]
        if not has_user_searcher:
            self.notes += apply_warm_start(experiment, self._plan, self._searcher)
        point_count = self._searcher.planned()
        #: Whether the listed trials are random samples that only illustrate the search space.
        self._lists_samples = self._is_adaptive and experiment.is_from_sweep
        if self._lists_samples:
            self._is_adaptive = False
            self._searcher = RandomSearch()
            self._searcher.begin(experiment.space, self._plan)
        #: None if only a budget or the searcher ends the experiment.
        self.trial_count = None if point_count is None else point_count * self._plan.repeats

    def format_title(self) -> str:
        """Return the experiment's name and its number of trials."""
        name = self.experiment.name
        if self.trial_count is None:
            return f"{name}, no fixed number of trials"
        return f"{name}, {self.trial_count:,} trial{'s' * (self.trial_count > 1)}"

    def iter_trials(self) -> Iterator[PlannedTrial]:
        """Yield the trials, or none if the searcher is adaptive. This consumes the searcher."""
        if self._is_adaptive:
            return
        index = 0
        while True:
            point = self._searcher.suggest()
            if not isinstance(point, Point):
                return
            for repeat in range(self._plan.repeats):
                self._searcher.observe(Created(index, 0.0, point, 0, "", "", repeat))
                index += 1
                yield point, repeat

    def get_listing_notes(self) -> list[str]:
        """Return notes on how the listed trials differ from those of a real run."""
        experiment = self.experiment
        if self._is_adaptive:
            return [f"{experiment.name}: its configs depend on results, so none are listed"]
        notes = []
        if self.trial_count is None or self.trial_count > MAX_LISTED:
            notes.append(f"at most the first {MAX_LISTED:,} trials are listed")
        if self._lists_samples:
            notes.append("its configs depend on results, so these are random samples of its space")
        elif experiment.space.is_random and "seed" not in experiment.spec:
            notes.append("it has no seed, so a run will draw other values than these")
        return [f"{experiment.name}: {note}" for note in notes]


def build_previews(experiments: Iterable[Experiment]) -> list[Preview]:
    """Return a preview of each of `experiments`.

    Raises one SpecError that lists every experiment with an invalid scheduler or searcher.
    """
    return map_collecting_errors(Preview, experiments)


def print_dry_run(
    experiments: Sequence[Experiment], output_format: str, notes: Iterable[str] = ()
) -> None:
    """Print the trials of `experiments` in `output_format`.

    `notes`, and the notes on each experiment, are printed on standard error.
    """
    trials_by_preview = {}
    spec_notes = []
    listing_notes = []
    for preview in build_previews(experiments):
        trials_by_preview[preview] = list(islice(preview.iter_trials(), MAX_LISTED))
        spec_notes += preview.notes
        listing_notes += preview.get_listing_notes()
    notes = list(dict.fromkeys([*spec_notes, *notes, *listing_notes]))
    print_notes(notes)

    if output_format == "json":
        listed = [_build_json(preview, trials) for preview, trials in trials_by_preview.items()]
        print_json({"experiments": listed, "notes": notes})
    elif output_format == "csv":
        records = []
        for preview, trials in trials_by_preview.items():
            for record in _build_records(trials):
                records.append({"experiment": preview.experiment.name} | record)
        print_records(records, "csv", ["experiment", "id"])
    else:
        for index, (preview, trials) in enumerate(trials_by_preview.items()):
            if index:
                print()
            _print_experiment(preview, trials, output_format)


def print_notes(notes: Iterable[str]) -> None:
    """Print each of `notes` on standard error."""
    for note in notes:
        print(escape_multiline_text(f"note: {note}"), file=sys.stderr)


def _print_experiment(preview: Preview, trials: list[PlannedTrial], output_format: str) -> None:
    title = escape_control_characters(preview.format_title())
    if output_format == "markdown":
        title = f"### {escape_markdown(title)}\n"
    print(title)
    if trials:
        print_records(_build_records(trials), output_format)


def _build_json(preview: Preview, trials: list[PlannedTrial]) -> dict[str, Any]:
    return {
        "name": preview.experiment.name,
        "trial_count": preview.trial_count,
        "trials": [
            {
                "config": point.config,
                "variant": point.variant,
                "repeat": repeat,
                "overrides": point.overrides,
            }
            for point, repeat in trials
        ],
    }


def _build_records(trials: list[PlannedTrial]) -> list[dict[str, Any]]:
    """Return a mapping from column title to value for each of `trials`."""
    has_repeats = any(repeat for _, repeat in trials)
    varied_keys = dict.fromkeys(key for point, _ in trials for key in point.varied)
    is_search = bool(varied_keys) or len({point.variant for point, _ in trials}) > 1
    records = []
    for index, (point, repeat) in enumerate(trials):
        record: dict[str, Any] = {"id": format_trial_id(index)}
        if point.variant is not None:
            record["variant"] = point.variant
        if has_repeats:
            record["repeat"] = repeat
        # If nothing is searched, as after --from-best, the complete config is shown.
        values = _get_varied_values(point, varied_keys) if is_search else flatten_dict(point.config)
        for key, value in values.items():
            title = key
            if key in record or key == "experiment":
                title = f"config/{key}"
            record[title] = "null" if value is None else value
        records.append(record)
    return records


def _get_varied_values(point: Point, varied_keys: Iterable[str]) -> dict[str, Any]:
    """Return the values of `point` for `varied_keys`, including those that its variant fixes."""
    values = dict(point.varied)
    for key in varied_keys:
        if key not in values:
            value = get_nested(point.config, key, ABSENT)
            if value is not ABSENT:
                values[key] = value
    return values
