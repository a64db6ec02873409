"""Unit coordinates as matrix rows, and the model's features of those rows."""

import math
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from tunecli.searchers.encoding import (
    UnitCoordinates,
    decode_coordinate,
    encode_number,
    is_unordered,
)
from tunecli.searchers.gaussian_process import Array
from tunecli.spec.domains import Choice, Domain

_QUANTISATION_TABLE_SIZE = 1024
#: The probability that `perturb_rows` resamples an unordered choice.
_RESAMPLE_PROBABILITY = 0.2


class FeatureAxes:
    """Has one axis for each of `domains`. A row is NaN on the axes that its config lacks."""

    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self.names = list(domains)
        self._domains = list(domains.values())
        self.unordered_mask = np.array(list(map(is_unordered, self._domains)), bool)
        #: The choices whose option may determine which other operators a config has.
        self.branching_mask = np.array(list(map(_may_contain_operators, self._domains)), bool)
        has_branch_names = any("@" in name[1:] for name in self.names)
        self.is_conditional = bool(self.branching_mask.any()) or has_branch_names
        self._inactive_features = np.where(self.unordered_mask, -1.0, 0.5)
        #: For each axis, its number of options, or 0 if it is not a choice.
        self._option_counts = np.array(
            [len(domain.options) if isinstance(domain, Choice) else 0 for domain in self._domains]
        )
        self._quantisation_tables = {
            axis: _build_quantisation_table(domain)
            for axis, domain in enumerate(self._domains)
            if getattr(domain, "q", None)
        }

    def build_rows(self, points: Iterable[UnitCoordinates]) -> Array:
        """Return a quantised row for each of `points`. A coordinate outside [0, 1] is kept."""
        rows = []
        for coordinates in points:
            rows.append([coordinates.get(name, math.nan) for name in self.names])
        matrix = np.array(rows, float)
        return np.where((matrix < 0) | (matrix > 1), matrix, self.quantise_rows(matrix))

    def get_coordinates(self, row: Array) -> UnitCoordinates:
        """Return the coordinates of `row` by name, without the NaN ones."""
        return {
            name: coordinate
            for name, coordinate in zip(self.names, row.tolist(), strict=True)
            if not math.isnan(coordinate)
        }

    def quantise_rows(self, rows: Array) -> Array:
        """Return `rows`, clipped, with one coordinate for all that decode to the same value."""
        is_inactive = np.isnan(rows)
        quantised = np.where(is_inactive, 0, rows).clip(0, 1 - 1e-12)
        option_counts = np.maximum(self._option_counts, 1)
        option_centres = (np.floor(quantised * option_counts) + 0.5) / option_counts
        quantised = np.where(self._option_counts, option_centres, quantised)
        for axis, table in self._quantisation_tables.items():
            quantised[:, axis] = table[(quantised[:, axis] * _QUANTISATION_TABLE_SIZE).astype(int)]
        return np.where(is_inactive, rows, quantised)

    def perturb_rows(
        self, rows: Array, step_size: float, rng: np.random.Generator, may_change_branch: bool
    ) -> Array:
        """Return a random neighbour of each of `rows`.

        About half of the ordered axes get Gaussian noise of scale `step_size`. A branching choice
        is resampled only if `may_change_branch`.
        """
        random_values = rng.random(rows.shape)
        shifted = rows + step_size * rng.normal(size=rows.shape) * (random_values < 0.5)
        may_resample = may_change_branch | ~self.branching_mask
        resample_mask = (random_values < _RESAMPLE_PROBABILITY) & may_resample
        resampled = np.where(resample_mask, rng.random(rows.shape), rows)
        categorical_mask = self.unordered_mask & ~np.isnan(rows)
        return self.quantise_rows(np.where(categorical_mask, resampled, shifted))

    def compute_boundary_proximity(self, rows: Array) -> Array:
        """Return how near each of `rows` is to the bounds of its ordered axes.

        The mean for uniformly random rows is 0, and the maximum, in a corner, is 2/3.
        """
        proximities = 4 * (rows[:, ~self.unordered_mask].clip(0, 1) - 0.5) ** 2 - 1 / 3
        axis_counts = np.maximum(np.isfinite(proximities).sum(1), 1)
        return np.asarray(np.nansum(proximities, 1) / axis_counts)

    def build_features(self, rows: Array) -> Array:
        """Return `rows` with a number for NaN: the centre of a range, or an option of its own."""
        return np.where(np.isnan(rows), self._inactive_features, rows)


def _may_contain_operators(domain: Domain) -> bool:
    if not isinstance(domain, Choice):
        return False
    return any(isinstance(option, dict | list | tuple) for option in domain.options)


@cache
def _build_quantisation_table(domain: Domain) -> Array:
    coordinates = np.linspace(0, 1, _QUANTISATION_TABLE_SIZE).tolist()
    values = [decode_coordinate(domain, coordinate) for coordinate in coordinates]
    return np.array([encode_number(domain, value) for value in values])
