"""Maximising a function of the config, by random sampling and then local search."""

from collections.abc import Callable, Iterator

import numpy as np

from tunecli.searchers.encoding import UnitCoordinates
from tunecli.searchers.feature_axes import FeatureAxes
from tunecli.searchers.gaussian_process import Array

#: The first candidates are random rows and neighbours of the best trials (the anchors).
_RANDOM_CANDIDATE_COUNT = 60
_ANCHOR_COUNT = 4
_CANDIDATES_PER_ANCHOR = 20
_ANCHOR_STEP_SIZE = 0.3
#: Each round of local search then adds neighbours of the best candidates so far.
_LOCAL_SEARCH_START_COUNT = 4
_CANDIDATES_PER_START = 15
_LOCAL_SEARCH_STEP_SIZES = (0.25, 0.12, 0.04)

#: Returns the coordinates on exactly the branches that its argument selects.
CoordinateResolver = Callable[[UnitCoordinates], UnitCoordinates]
#: A config's coordinates, and its value.
Candidate = tuple[UnitCoordinates, float]


class CandidateSearch:
    """Searches the configs on `axes`.

    Args:
        axes: The axes of the rows.
        resolve_coordinates: Tells which axes are active on each branch of a conditional space.
        fixed_coordinates: The coordinates that every candidate has.
        seed: The seed of the random candidates.
    """

    def __init__(
        self,
        axes: FeatureAxes,
        resolve_coordinates: CoordinateResolver,
        fixed_coordinates: UnitCoordinates,
        seed: int,
    ) -> None:
        self._axes = axes
        self._resolve_coordinates = resolve_coordinates
        self._fixed_row = axes.build_rows([fixed_coordinates])[0]
        self._rng = np.random.default_rng(seed)

    def find_maxima(
        self, compute_values: Callable[[Array], Array], ranked_rows: Array
    ) -> Iterator[Candidate]:
        """Return candidates, best first by `compute_values`. `ranked_rows` are sorted trials."""
        axes = self._axes
        rng = self._rng
        anchors = ranked_rows[:_ANCHOR_COUNT].repeat(_CANDIDATES_PER_ANCHOR, 0)
        neighbours = axes.perturb_rows(anchors, _ANCHOR_STEP_SIZE, rng, may_change_branch=True)
        rows = np.vstack([np.full((_RANDOM_CANDIDATE_COUNT, len(axes.names)), np.nan), neighbours])
        rows = axes.quantise_rows(np.where(np.isnan(rows), rng.random(rows.shape), rows))
        if axes.is_conditional:
            self._clear_inactive_axes(rows)
        rows = self._apply_fixed_coordinates(rows)
        values = compute_values(rows)
        for step_size in _LOCAL_SEARCH_STEP_SIZES:
            start_indices = np.argsort(-values)[:_LOCAL_SEARCH_START_COUNT]
            starts = rows[start_indices].repeat(_CANDIDATES_PER_START, 0)
            neighbours = axes.perturb_rows(starts, step_size, rng, may_change_branch=False)
            neighbours = self._apply_fixed_coordinates(neighbours)
            rows = np.vstack([rows, neighbours])
            values = np.concatenate([values, compute_values(neighbours)])
        sorted_indices = np.argsort(-values)
        return (
            (axes.get_coordinates(rows[index]), float(values[index])) for index in sorted_indices
        )

    def _clear_inactive_axes(self, rows: Array) -> None:
        """Set the axes that are not on a row's branch to NaN. Each branch is resolved once."""
        axes = self._axes
        row_indices_by_branch: dict[bytes, list[int]] = {}
        for index, options in enumerate(rows[:, axes.branching_mask]):
            row_indices_by_branch.setdefault(options.tobytes(), []).append(index)
        for indices in row_indices_by_branch.values():
            resolved = self._resolve_coordinates(axes.get_coordinates(rows[indices[0]]))
            inactive_mask = np.array([name not in resolved for name in axes.names])
            rows[np.ix_(indices, inactive_mask)] = np.nan

    def _apply_fixed_coordinates(self, rows: Array) -> Array:
        return np.where(np.isnan(self._fixed_row), rows, self._fixed_row)
