"""Detects trials that ran different versions of the user's source."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tunecli.analysis.records import TrialRecord, emit_warning, join_truncated

_MAX_LISTED_COUNT = 5


def count_code_versions(trials: Iterable[TrialRecord]) -> Counter[str]:
    """Return how many of `trials` each version produced results for. Unknown ones are omitted."""
    return Counter(version for trial in trials for version in trial.code_versions)


def warn_of_mixed_code_versions(trials: Sequence[TrialRecord]) -> None:
    """Warn if `trials`, which are being ranked together, did not all run the same source."""
    trial_counts = count_code_versions(trials)
    if len(trial_counts) < 2:
        return
    descriptions = []
    for version, trial_count in trial_counts.items():
        noun = "trial" if trial_count == 1 else "trials"
        descriptions.append(f"{version} ({trial_count} {noun})")
    versions_text = join_truncated(descriptions, _MAX_LISTED_COUNT)
    message = f"Trials of different code versions are ranked together: {versions_text}."
    continued_ids = [trial.id for trial in trials if len(trial.code_versions) > 1]
    if continued_ids:
        ids_text = join_truncated(continued_ids, _MAX_LISTED_COUNT)
        message += f" Continued from another version's checkpoint: {ids_text}."
    emit_warning(f"{message} To separate them, use --group-by code_version or --filter.")
