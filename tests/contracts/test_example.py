import pytest

from tests.support.project import REPOSITORY_ROOT

SPEC = REPOSITORY_ROOT / "experiments/contracts/spec.yaml"

pytestmark = pytest.mark.slow


def test_example_reaches_expected_accuracy(project):
    assert project.run_cli_json("run", SPEC)["experiments"][0]["best"]["value"] > 0.85


def test_example_fails_on_misspelt_key_before_first_result(project):
    project.run_cli("run", SPEC, "--set", "config={lr: 1, batchsize: 8}", status=1)
    (trial,) = project.list_trial_directories("contracts")
    assert "Is 'batchsize' a misspelling of it?" in (trial / "error.txt").read_text()
    assert not (trial / "result.json").exists() or not (trial / "result.json").read_text()
