"""Prints, for each of other people's specs, whether `--smoke` passes, or else the cause.

Usage: python benchmarks/rl_specs.py [--check-only] [PATTERN]. Needs the rllib and atari extras,
gymnasium[mujoco], and the specs in $TUNECLI_TEST_DATA/specs.

Each spec is checked as written, as `tunecli run` does before any trial. If the error gives a
`--set`, that is applied and the spec is checked again. All specs that pass then share one
`tunecli run --smoke`, so that the libraries are imported only once for each algorithm. To fit a
small machine, that run has only the first environment of a grid, and the sizes in `SIZE_LIMITS`.
"""

import contextlib
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from harness import ENVIRONMENT, TUNECLI, isolate_network

from tunecli.engine.resources import ResourceAllocator
from tunecli.executors.machine import Machine
from tunecli.model.errors import TuneError
from tunecli.rl.spec_review import review_spec
from tunecli.runner.environment_checks import find_environment_problems
from tunecli.spec.loader import load_experiments
from tunecli.trainable.base import SpecReview

SUGGESTED_OPTION = re.compile(r"--set (?:'([^']+)'|(\S+))")
MAX_OPTION_COUNT = 3
#: The value that replaces each of these keys, wherever a config has it.
SIZE_LIMITS = {
    "num_workers num_env_runners num_learner_workers num_sgd_iter num_epochs": 1,
    "num_envs_per_worker num_envs_per_env_runner": 2,
    "evaluation_duration evaluation_num_episodes": 1,
    "rollout_fragment_length sample_batch_size": 8,
    "sgd_minibatch_size sgd_batchsize": 16,
    "train_batch_size timesteps_per_batch timesteps_per_iteration": 16,
    "learning_starts num_steps_sampled_before_learning_starts random_timesteps": 16,
    "buffer_size": 100,
}


def check_spec(path, options):
    """Return the experiments in `path` with `options`, and their back ends, or raise TuneError."""
    experiments = load_experiments([path], options)
    allocator = ResourceAllocator({"": Machine().capacity})
    backends = set()
    for experiment in experiments:
        for _, message in find_environment_problems(experiment, allocator):
            raise TuneError(message)
        points = experiment.space.get_smoke_points(0)
        settings = experiment.build_plan(0).get_settings(points[0].overrides)
        varied = list({key for point in points for key in point.varied})
        configs = [point.config for point in points]
        review = SpecReview(configs, varied, settings, experiment.base_dir)
        backends.add(review_spec(settings.run, review).backend)
    return experiments, backends


def check_with_suggested_options(path):
    """Return the experiments in `path` (None if it is rejected), the options, and a description."""
    options = []
    while True:
        try:
            experiments, backends = check_spec(path, options)
        except TuneError as error:
            match = SUGGESTED_OPTION.search(str(error))
            if not match or len(options) == MAX_OPTION_COUNT:
                cause = " ".join(str(error).replace(f"{path.parent}/", "").split())
                return None, options, cause[:200]
            options.append(match[1] or match[2])
        else:
            return experiments, options, " and ".join(sorted(backends))


def limit_sizes(config):
    for keys, limit in SIZE_LIMITS.items():
        for key in config.keys() & keys.split():
            config[key] = limit
    for value in config.values():
        if isinstance(value, dict):
            limit_sizes(value)


def reduce_spec(experiment):
    spec = {key: copy.deepcopy(experiment.spec[key]) for key in ("run", "config")}
    spec["stop"] = experiment.spec.get("stop", {})
    config = spec["config"]
    for key in ("env", "framework"):
        if isinstance(config.get(key), dict):
            config[key] = config[key]["grid_search"][0]
    config["timesteps_per_iteration"] = None
    if spec["run"] in ("PPO", "APPO", "IMPALA") and "timesteps_per_batch" not in config:
        config["train_batch_size"] = None
    if spec["run"] == "PPO" and not config.keys() & {"sgd_batchsize", "minibatch_size"}:
        config["sgd_minibatch_size"] = None
    has_learning_start = "num_steps_sampled_before_learning_starts" in config
    if spec["run"] in ("DQN", "SAC", "TD3") and not has_learning_start:
        config["learning_starts"] = None
    limit_sizes(config)
    return spec


def run_smoke_test(specs_by_name):
    """Return the error of each of `specs_by_name`, or None for one whose trials all passed."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "specs.json").write_text(json.dumps(specs_by_name))
        options = ["--smoke", "--local-dir", "out", "-j1", "--format", "json"]
        command, env = isolate_network([*TUNECLI, "run", "specs.json", *options], directory)
        process = subprocess.run(
            command, cwd=directory, env=ENVIRONMENT | env, capture_output=True, text=True
        )
        if process.returncode not in (0, 1):
            sys.exit(process.stderr[-3000:])
        errors = {}
        for experiment in json.loads(process.stdout)["experiments"]:
            error = None
            statuses = {status for status, count in experiment["counts"].items() if count}
            if statuses != {"TERMINATED"}:
                error_files = Path(directory, experiment["path"]).glob("*/error.txt")
                texts = [" ".join(path.read_text().split())[-600:] for path in error_files]
                error = next(iter(texts), str(experiment["counts"]))
            errors[experiment["name"]] = error
        return errors


def main(arguments):
    warnings.simplefilter("ignore")
    is_check_only = "--check-only" in arguments
    pattern = next((argument for argument in arguments if not argument.startswith("-")), "")
    directory = Path(os.environ["TUNECLI_TEST_DATA"], "specs").absolute()
    paths = [path for path in sorted(directory.iterdir()) if re.search(pattern, path.name)]
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):  # MuJoCo writes a log.
        checks = {path: check_with_suggested_options(path) for path in paths}
    specs_by_name = {}
    for path, (experiments, _, _) in checks.items():
        for index, experiment in enumerate(experiments or []):
            specs_by_name[f"{path.name}-{index}"] = reduce_spec(experiment)
    errors = {}
    if specs_by_name and not is_check_only:
        errors = run_smoke_test(specs_by_name)

    passed_counts = [0] * (MAX_OPTION_COUNT + 1)
    for path, (experiments, options, description) in checks.items():
        failures = [error for name, error in errors.items() if error and name.startswith(path.name)]
        status = "FAIL"
        if failures:
            description = failures[0]
        elif experiments:
            status = "pass"
            passed_counts[len(options)] += 1
        suffix = "".join(f" [--set {option}]" for option in options)
        print(f"{status}  {path.name}{suffix}: {description}")
    print(
        f"Of {len(paths)} specs, {passed_counts[0]} pass as written, {passed_counts[1]} after one "
        f"--set, and {sum(passed_counts[2:])} after several."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
