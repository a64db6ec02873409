"""Parsing the value of `--slurm`, and reading a job's resources from its options."""

import re
from collections.abc import Mapping

from tunecli.model.errors import TuneError

#: By long name. The value of a flag is None.
SbatchOptions = dict[str, str | None]

_EXAMPLE = "as in 'partition=gpu,time=4:00:00,cpus-per-task=8'"
_NAME_PATTERN = re.compile(r"[a-z][a-z-]+")
#: Options that need no value. After a comma, any other bare word continues the previous value.
_FLAGS = frozenset(
    {"contiguous", "exclusive", "nice", "no-requeue", "overcommit", "oversubscribe", "spread-job"}
)
_SINGLE_TASK_OPTIONS = ("nodes", "ntasks", "ntasks-per-node")
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "mincpus", "exclusive")
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gres")
#: Why each of these options cannot be set.
_RESERVED_OPTIONS = {
    "array": "use --slurm-jobs for several jobs",
    "clusters": "jobs must run on the cluster of this machine",
    "export": "jobs get this process's environment; add variables with env_vars",
    "export-file": "jobs get this process's environment; add variables with env_vars",
    "job-name": "tunecli finds and cancels its jobs by their name",
    "requeue": "tunecli replaces a job that ends",
    **dict.fromkeys(("parsable", "test-only", "wait", "wrap"), "tunecli submits the jobs itself"),
}


def parse_sbatch_options(value: str | Mapping[str, object]) -> SbatchOptions:
    """Return the options in `value`: `name=value` pairs and flags between commas, or a mapping.

    Raises:
        TuneError: An option is malformed, or conflicts with how tunecli uses its jobs.
    """
    if isinstance(value, str):
        options = _split_options(value)
    elif isinstance(value, Mapping):
        options = {}
        for name, option_value in value.items():
            if option_value is True:
                options[_normalize_name(str(name))] = None
            elif option_value is not False and option_value is not None:
                options[_normalize_name(str(name))] = str(option_value)
    else:
        raise TuneError(f"slurm must be a string or a dict of sbatch options, not {value!r}")
    for name, text in options.items():
        if name in _RESERVED_OPTIONS:
            raise TuneError(f"--slurm cannot set {name!r}: {_RESERVED_OPTIONS[name]}")
        if name in _SINGLE_TASK_OPTIONS and text != "1":
            raise TuneError(
                f"--slurm cannot set {name}={text}: each job is one task on one node. "
                "Use cpus-per-task for larger jobs, and --slurm-jobs for more of them"
            )
    return options


def sets_cpu_count(options: SbatchOptions) -> bool:
    """Return whether `options` determine how many CPUs a job has."""
    return any(name in options for name in _CPU_OPTIONS)


def get_requested_resources(options: SbatchOptions) -> dict[str, float]:
    """Return the "cpu" and "gpu" counts of a job, as far as `options` state them."""
    resources: dict[str, float] = {}
    cpu_text = options.get("cpus-per-task") or ""
    if cpu_text.isdecimal() and "exclusive" not in options:
        resources["cpu"] = int(cpu_text)
    for name in _GPU_OPTIONS:
        pattern = r"(?:^|,)gpu(?::[^:,]+)?:(\d+)(?:,|$)" if name == "gres" else r"(?:^|:)(\d+)$"
        match = re.search(pattern, options.get(name) or "")
        if match:
            resources["gpu"] = int(match[1])
    return resources


def _split_options(text: str) -> SbatchOptions:
    options: SbatchOptions = {}
    name = ""
    # Whitespace separates options too if a `--` follows, as on sbatch's command line.
    for part in re.split(r",|\s+(?=--)", text):
        part = part.strip()
        if not part:
            continue
        part_name, equals_sign, value = part.partition("=")
        is_flag = part.startswith("--") or part.replace("_", "-") in _FLAGS
        if equals_sign or is_flag:
            name = _normalize_name(part_name)
            if name in options:
                raise TuneError(f"--slurm sets {name!r} twice")
            options[name] = value.strip() if equals_sign else None
        elif options.get(name):
            options[name] = f"{options[name]},{part}"  # As in partition=short,long.
        else:
            raise TuneError(f"--slurm: {part!r} is not of the form NAME=VALUE, {_EXAMPLE}")
    return options


def _normalize_name(text: str) -> str:
    name = text.strip().removeprefix("--").replace("_", "-")
    if not _NAME_PATTERN.fullmatch(name):
        raise TuneError(f"--slurm: {text!r} is not the long name of an sbatch option, {_EXAMPLE}")
    return name
