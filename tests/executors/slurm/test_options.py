"""The value of `--slurm`."""

import pytest

from tunecli.executors.slurm.options import get_requested_resources, parse_sbatch_options
from tunecli.model.errors import TuneError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", {}),
        ("partition=gpu,time=4:00:00", {"partition": "gpu", "time": "4:00:00"}),
        (" cpus_per_task = 8, exclusive, ", {"cpus-per-task": "8", "exclusive": None}),
        ("partition=a,b,exclude=n[1,3-4]", {"partition": "a,b", "exclude": "n[1,3-4]"}),
        ("--mem=4G --gres=gpu:1 --hold", {"mem": "4G", "gres": "gpu:1", "hold": None}),
        ({"time": 5, "exclusive": True, "qos": None}, {"time": "5", "exclusive": None}),
    ],
)
def test_parse_sbatch_options_accepts_common_spellings(value, expected):
    assert parse_sbatch_options(value) == expected


@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        ("gpu", "'gpu' is not of the form NAME=VALUE"),
        ("p=gpu", "'p' is not the long name"),
        ("time=1,time=2", "'time' twice"),
        ("nodes=2", "nodes=2"),
        ("export=NONE", "'export'"),
        (3, "not 3"),
    ],
)
def test_parse_sbatch_options_rejects_invalid_option(value, expected_error):
    with pytest.raises(TuneError, match=expected_error):
        parse_sbatch_options(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("cpus-per-task=8,gres=gpu:a100:2", {"cpu": 8, "gpu": 2}),
        ("gres=tmp:9,gpu:1", {"gpu": 1}),
        ("gpus=v100:4,cpus-per-task=2,exclusive", {"gpu": 4}),
    ],
)
def test_get_requested_resources_reads_counts(value, expected):
    assert get_requested_resources(parse_sbatch_options(value)) == expected


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (("--slurm", "time=5"), "needs sbatch"),
        (("--slurm-jobs", "2"), "needs --slurm"),
        (("--slurm", "", "--ray-address", "auto"), "--ray-address"),
        (("--slurm", "", "--cpus", "2"), "resources come from the cluster"),
    ],
)
def test_run_rejects_unusable_slurm_option(project, arguments, expected_error):
    project.write("spec.yaml", "command: 'true'")
    process = project.run_cli("run", "spec.yaml", *arguments, status=2, env={"PATH": ""})
    assert expected_error in process.stderr
