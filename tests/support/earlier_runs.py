"""Directories of earlier runs, for `warm_start`."""

import json
from collections import defaultdict

from tunecli.model.events import Reported


def write_ray_run(directory, simulation):
    """Write the trials of the finished `simulation` to `directory` in Ray's layout."""
    lines_by_trial = defaultdict(list)
    for event in simulation.journal:
        if isinstance(event, Reported):
            lines_by_trial[event.trial].append(json.dumps(event.result) + "\n")
    for index, lines in lines_by_trial.items():
        trial = simulation.state.trials[index]
        trial_directory = directory / trial.id
        trial_directory.mkdir(parents=True)
        (trial_directory / "params.json").write_text(json.dumps(trial.config))
        (trial_directory / "result.json").write_text("".join(lines))
    return str(directory)
