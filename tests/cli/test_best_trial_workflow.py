"""The steps after a search: retraining its best config, comparing, and finding its files."""

from pathlib import Path

import pytest

from tunecli import ExperimentAnalysis

SPEC = """
    command: python t.py {width} {checkpoint_dir}
    config: {width: {grid_search: [16, 32]}}
    repeats: 2
    metric: acc
    mode: max
"""


@pytest.fixture
def searched_project(project):
    code = """
        import sys
        open(sys.argv[2] + "/model", "w").write(sys.argv[1])
        print('{"acc": 0.%s}' % sys.argv[1])
    """
    project.write("t.py", code)
    project.write("spec.yaml", SPEC)
    project.run_cli("run", "spec.yaml")
    return project


def test_analysis_flags_identical_repeats_and_finds_best_files(searched_project):
    analysis = ExperimentAnalysis(searched_project.path / "tune_results/spec")
    [conclusion] = analysis.compare("acc").differences["verdict"]
    assert conclusion.startswith("identical runs")
    assert Path(analysis.best_logdir, "checkpoint", "model").read_text() == "32"


def test_analyze_shows_retrained_config_with_its_search(searched_project):
    searched_project.run_cli("run", "spec.yaml", "--from-best", "tune_results/spec")
    paths = ("tune_results/spec", "tune_results/spec_best")
    output = searched_project.run_cli("analyze", *paths, "--format", "markdown").stdout
    rows = [line for line in output.splitlines() if line.startswith("| spec") and "best" in line]
    assert any("width=32" in row for row in rows)
    assert any(row.split("|")[2].strip() == "32" for row in rows)


@pytest.mark.parametrize("words", ["resume", "status", "logs 1", "run s.yaml --from-best"])
def test_shell_completion_completes_directory(project, words):
    words = f"tunecli {words} tu"
    env = {"_TUNECLI_COMPLETE": "bash_complete", "COMP_WORDS": words}
    env["COMP_CWORD"] = str(len(words.split()) - 1)
    assert project.run_cli(env=env).stdout == "file,tu\n"
