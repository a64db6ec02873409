import pytest

from tunecli.model.errors import TuneError
from tunecli.schedulers import CONTINUE, EVERY_RESULT, FIFOScheduler, Scheduler
from tunecli.schedulers.catalog import build_scheduler


def test_build_scheduler_rejects_ray_methods():
    class RayStyleScheduler(FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            return "STOP"

    for value in (RayStyleScheduler, RayStyleScheduler()):
        with pytest.raises(
            TuneError, match=r"RayStyleScheduler\.on_trial_result .* never be called"
        ):
            build_scheduler(value, ".")


def test_milestone_defaults_to_every_result_if_decide_is_overridden():
    class DecidingScheduler(Scheduler):
        def decide(self, trial, population):
            return CONTINUE

    assert DecidingScheduler().milestone(None) == EVERY_RESULT
    assert FIFOScheduler().milestone(None) is None


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [
        ("scheduler: broken.py:Any", "No module named 'absent'"),
        ("scheduler: plugins.py:FailingScheduler", 'plugins.py", line 5, in begin'),
        ("search_alg: plugins.py:FailingSearcher", 'plugins.py", line 7, in __init__'),
        ("search_alg: {type: plugins.py:FailingSearcher, siz: 3}", "Did you mean 'size'?"),
    ],
)
def test_plugin_error_is_reported_at_spec_key(project, setting, expected_text):
    project.write("broken.py", "import absent")
    project.write(
        "plugins.py",
        """
        from tunecli.schedulers import Scheduler
        from tunecli.searchers import Searcher
        def train(config): return {"score": 1}
        class FailingScheduler(Scheduler):
            def begin(self, plan): plan.objectiv
        class FailingSearcher(Searcher):
            def __init__(self, size="many"): int(size)
        """,
    )
    project.write("spec.yaml", f"run: plugins.py:train\n{setting}")
    stderr = project.run_cli("run", "spec.yaml", status=2).stderr
    assert "spec.yaml:2:" in stderr and expected_text in stderr and "strategy.py" not in stderr
