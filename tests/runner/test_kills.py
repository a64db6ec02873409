import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import kill_campaign


@pytest.mark.slow
def test_resume_after_random_kills_matches_baseline(tmp_path):
    assert kill_campaign.run_kill_campaign(36, tmp_path)["runner"]


def test_resume_of_truncated_journal_matches_baseline(tmp_path):
    spec = {key: value for key, value in kill_campaign.SPEC.items() if "checkpoint" not in key}
    baseline = kill_campaign.create_project(tmp_path / "baseline")
    baseline.write("spec.json", json.dumps({**spec, "stop": {"training_iteration": 4}}))
    baseline.run_cli("run", "spec.json")
    expected = kill_campaign.read_final_state(baseline)

    @settings(max_examples=12)
    @given(st.integers(0, 10_000))
    def check_truncation(retained_basis_points):
        project = kill_campaign.Project(tmp_path / "truncated")
        shutil.rmtree(project.path, ignore_errors=True)
        shutil.copytree(baseline.path, project.path)
        journal = project.path / "tune_results/spec/journal.jsonl"
        length = journal.stat().st_size * retained_basis_points // 10_000
        journal.write_bytes(journal.read_bytes()[:length])
        project.run_cli("resume")
        assert kill_campaign.read_final_state(project) == expected

    check_truncation()
