"""Which trials can be the best, and what the choice of the best rests on."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum


class Eligibility(IntEnum):
    """Only the trials with the highest eligibility compete to be the best."""

    #: It violates a constraint or has not reported its key, and is never the best.
    INFEASIBLE = 0
    #: The searcher sets training lengths, and the trial did not reach the full length.
    PARTIAL = 1
    ELIGIBLE = 2


def describe_basis(eligibilities: Iterable[Eligibility], has_repeats: bool) -> list[str]:
    """Return a line that says among which trials the best was chosen, unless all were compared.

    `eligibilities` has an item for each trial with a score. `has_repeats` is whether the best
    score is a mean over several seeds.
    """
    counts = Counter(eligibilities)
    if set(counts) <= {Eligibility.ELIGIBLE}:
        return []
    full_count = counts[Eligibility.ELIGIBLE]
    partial_count = counts[Eligibility.PARTIAL]
    infeasible_count = counts[Eligibility.INFEASIBLE]
    exclusions = []
    if not full_count:
        basis = f"{_count_trials(partial_count)}, of which none trained to the end"
    elif partial_count:
        basis = f"{_count_trials(full_count)} that trained to the end"
        exclusions.append(f"{partial_count} that stopped earlier")
    else:
        basis = _count_trials(full_count)
    if infeasible_count:
        exclusions.append(f"{infeasible_count} that did not meet the constraints")
    line = f"Basis: {basis}"
    if not has_repeats:
        line += ", with one seed for each"
    if exclusions:
        line += f". Not compared: {' and '.join(exclusions)}"
    return [line]


def _count_trials(count: int) -> str:
    return f"{count} trial{'s' * (count != 1)}"
