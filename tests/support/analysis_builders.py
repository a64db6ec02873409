"""Builds result directories for tests, and runs `tunecli analyze` on them in the test process."""

import json
import os
import time

from click.testing import CliRunner

from tunecli.cli.analyze import command
from tunecli.model import events
from tunecli.model.decisions import Action, Decision, Exploit
from tunecli.model.objectives import Objective
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Cause, CheckpointRecord, Point
from tunecli.store import checkpoints
from tunecli.store.manifest import Manifest, write_manifest
from tunecli.store.writer import ExperimentWriter


class ExperimentBuilder:
    """Writes an experiment to `path` through the real `ExperimentWriter`, without running trials.

    The experiment is live until the `with` block exits. A result that is not a dict is the value
    of the metric `score`.
    """

    def __init__(self, path, objectives=(("score", "max"),), repeats=1, name=None, task_keys=()):
        path.mkdir(parents=True)
        self.path = path
        manifest = Manifest(
            name=name or path.name,
            created=time.time(),
            seed=0,
            spec={},
            objectives=tuple(Objective(metric, mode) for metric, mode in objectives),
            repeats=repeats,
            task_keys=task_keys,
            spec_dir=str(path),
            spec_dir_relative=".",
        )
        write_manifest(str(path), manifest)
        self.state = ExperimentState()
        self.writer = ExperimentWriter(str(path))
        self.writer.recover_state(self.state.apply_event, self.state.trials)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.writer.close()

    def record_event(self, event):
        """Apply `event` to the state and append it to the journal."""
        self.state.apply_event(event)
        self.writer.record_events([event])

    def start_trial(self, config, point=None, variant=None, directory_name=None, seed=None):
        """Start a trial and return its index. Trials with the same `point` key are repeats."""
        index = len(self.state.trials)
        point_key = point or repr(config)
        repeat = len(self.state.trials_by_point.get(point_key, ()))
        search_point = Point(point_key, config, varied=config, variant=variant)
        name = directory_name or f"{index:05d}_trial"
        if seed is None:
            seed = 100 + index
        self.record_event(events.Created(index, 0.0, search_point, seed, name, name, repeat))
        self.record_event(events.Started(index, 0.0, 1))
        return index

    def report_result(self, index, result, checkpoint=False):
        """Report `result` for trial `index`, and save a checkpoint if `checkpoint` is true."""
        trial = self.state.trials[index]
        iteration = trial.rows + 1
        result = {
            **_to_result_dict(result),
            "training_iteration": iteration,
            "trial_id": trial.id,
            "done": False,
        }
        checkpoint_record = None
        if checkpoint:
            trial_directory = self.writer.get_trial_directory(trial)
            partial_directory = checkpoints.create_partial_checkpoint(trial_directory)
            with open(os.path.join(partial_directory, "weights"), "w") as file:
                file.write(str(iteration))
            metadata = checkpoints.CheckpointMetadata(iteration=iteration, result=result)
            name = checkpoints.commit_checkpoint(partial_directory, metadata)
            checkpoint_record = CheckpointRecord(name, iteration, iteration)
        self.record_event(events.Reported(index, 0.0, 1, result, checkpoint=checkpoint_record))

    def exploit_checkpoint(self, index, source_index, checkpoint_name, config):
        """Make trial `index` continue with `config` from a checkpoint of trial `source_index`."""
        exploit = Exploit(source_index, checkpoint_name, config)
        self.record_event(events.Decided(index, 0.0, Decision(Action.CONTINUE, exploit=exploit)))

    def finish_trial(self, index, error=None):
        """End trial `index`, as a failure if `error` is given, and flush its files."""
        if error:
            self.record_event(events.Failed(index, 0.0, error, f"Traceback:\n{error}", final=True))
        else:
            self.record_event(events.Finished(index, 0.0, Cause.DONE, "returned"))
        self.writer.flush()

    def add_trial(self, config, results, error=None, checkpoints=(), **options):
        """Write a finished trial and return its directory. `checkpoints` lists iterations."""
        index = self.start_trial(config, **options)
        for iteration, result in enumerate(results, 1):
            self.report_result(index, result, iteration in checkpoints)
        self.finish_trial(index, error)
        return self.path / self.state.trials[index].directory_name


def write_repeats(path, values_by_config, first_seed=0, **options):
    """Write an experiment with one result for each value, and return `path`.

    `values_by_config` maps (env, algo) to each repeat's score. Trials are seeded consecutively from
    `first_seed`, and `env` defines the tasks.
    """
    repeats = max(map(len, values_by_config.values()))
    with ExperimentBuilder(path, repeats=repeats, task_keys=("env",), **options) as builder:
        for (env, algo), values in values_by_config.items():
            for value in values:
                seed = first_seed + len(builder.state.trials)
                builder.add_trial({"env": env, "algo": algo}, [value], seed=seed)
    return path


def write_ray_trial(directory, results, config=None):
    """Write `results` and `config` to a new trial `directory` in Ray's format, and return it."""
    directory.mkdir(parents=True)
    (directory / "params.json").write_text(json.dumps(config or {}))
    with (directory / "result.json").open("w") as file:
        for iteration, result in enumerate(results, 1):
            row = {"training_iteration": iteration, **_to_result_dict(result)}
            file.write(json.dumps(row) + "\n")
    return directory


def run_analyze(*args, env=None, status=0):
    """Run `tunecli analyze` with `args` in this process. A `TuneError` is raised, not printed."""
    runner = CliRunner(env={"COLUMNS": "120", **(env or {})})
    result = runner.invoke(command, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_analyze_json(*args, status=0):
    """Run `tunecli analyze --format json` with `args`, and parse the output as strict JSON."""

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(
        run_analyze(*args, "--format", "json", status=status).stdout, parse_constant=reject_constant
    )


def get_trial_values(*args):
    """Run `tunecli analyze` with `args`, and return each trial's value by id, in ranked order."""
    return {trial["id"]: trial["value"] for trial in run_analyze_json(*args)["trials"]}


def _to_result_dict(result):
    if isinstance(result, dict):
        return result
    return {"score": result}
