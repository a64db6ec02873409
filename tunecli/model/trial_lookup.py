"""Finding the trial that a command's argument names."""

from collections.abc import Sequence

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.trial import Trial

_MAX_SUGGESTED_TRIALS = 1000


def find_trial(trials: Sequence[Trial], identifier: str, experiment_directory: str) -> Trial:
    """Return the one of `trials` whose index, name or directory name is `identifier`.

    Raises TuneError, which names `experiment_directory`, if there is none.
    """
    if identifier.isdecimal() and len(identifier) < 20 and int(identifier) < len(trials):
        return trials[int(identifier)]
    for trial in trials:
        if identifier in (trial.directory_name, trial.name):
            return trial
    valid_range = f"Its trials are 0 to {len(trials) - 1}." if trials else "It has no trials yet."
    names = (trial.directory_name for trial in trials[:_MAX_SUGGESTED_TRIALS])
    hint = format_name_suggestion(identifier, names)
    raise TuneError(f"{experiment_directory} has no trial {identifier!r}. {valid_range}{hint}")
