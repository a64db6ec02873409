import json
import os
import sys
from pathlib import Path

import pytest

import tunecli as tune
from tests.support.processes import wait_until


class FlakyTrainable(tune.Trainable):
    """Fails once, after a checkpoint; or on every step with `always_fails`."""

    def step(self):
        if self.config["always_fails"] or (self.iteration == 1 and not hasattr(self, "restored")):
            raise ValueError("flaky")
        return {"nested": {"n": self.iteration + 1}}

    def save_checkpoint(self, directory):
        return {}

    def load_checkpoint(self, state):
        self.restored = True


class Recorder(tune.LoggerCallback):
    def __init__(self):
        self.calls = []
        self.step_count = 0

    def setup(self, total_num_samples, **info):
        self.calls.append(f"setup {total_num_samples}")

    def on_step_begin(self, iteration, trials, **info):
        self.step_count += iteration == self.step_count

    def log_trial_start(self, trial):
        self.calls.append(f"start {trial} {trial.status}")

    def log_trial_result(self, iteration, trial, result):
        self.calls.append(f"result {result['nested/n']} {result['config']['always_fails']}")

    def on_checkpoint(self, checkpoint, **info):
        self.calls.append(sorted(Path(checkpoint.path).parent.glob("check*"))[0].name)

    def log_trial_restore(self, trial):
        self.calls.append("restore")

    def on_trial_recover(self, trial, **info):
        self.calls.append(f"recover {'flaky' in Path(trial.error_file).read_text()}")

    def log_trial_end(self, trial, failed=False):
        result_count = 0 if failed else Path(trial.path, "result.json").read_text().count("\n")
        self.calls.append(f"end {failed} {result_count}")

    def on_experiment_end(self, trials, **info):
        self.calls.append([trial.status for trial in trials])


def test_callback_hooks_follow_event_sequence():
    recorder = Recorder()
    tune.run(
        FlakyTrainable,
        config={"always_fails": tune.grid_search([False, True])},
        stop={"training_iteration": 2},
        callbacks=[recorder],
        checkpoint_freq=1,
        max_failures=1,
        jobs=1,
        raise_on_failed_trial=False,
    )
    first = "start FlakyTrainable_00000 RUNNING"
    second = "start FlakyTrainable_00001 RUNNING"
    assert recorder.calls == [
        *("setup 2", first, "result 1 False", "checkpoint_000001", "recover True"),
        *(first, "restore", "result 2 False", "checkpoint_000001", "end False 2"),
        *(second, "recover True", second, "end True 0", ["TERMINATED", "ERROR"]),
    ]
    assert recorder.step_count > 0


def yield_fifty_results(config):
    for step in range(50):
        yield {"step": step}


def test_callback_that_blocks_or_raises_delays_no_trial(capsys):
    class RaisingCallback(tune.Callback):
        def on_trial_result(self, result, **info):
            result["should_checkpoint"] = True
            raise SystemExit("oops")

    class BlockingCallback(tune.Callback):
        results = 0

        def on_trial_result(self, trial, **info):
            journal = Path(trial.path).parent / "journal.jsonl"
            wait_until(lambda: self.results or '"Closed"' in journal.read_text())
            self.results += 1

    blocking_callback = BlockingCallback()
    analysis = tune.run(
        yield_fifty_results,
        num_samples=3,
        callbacks=[RaisingCallback(), blocking_callback],
        verbose=0,
    )
    assert [trial.last_result["step"] for trial in analysis.trials] == [49] * 3
    assert blocking_callback.results == 150
    notes = capsys.readouterr().err
    assert notes.count("RaisingCallback raised in on_trial_result") == 1 and "oops" in notes
    assert notes.count("'should_checkpoint' in a result") == 1


def test_callback_state_is_restored_on_resume(project):
    project.write(
        "code.py",
        """
        import json, tunecli

        def train(config):
            return {"x": 1}

        class CompletionLog(tunecli.Callback):
            def __init__(self, file):
                self.file, self.done = file, []
            def on_trial_complete(self, trial, **info):
                self.done.append(trial.trial_id)
            def get_state(self):
                return {"done": self.done}
            def set_state(self, state):
                self.done = [*state["done"], "resumed"]
            def on_experiment_end(self, **info):
                with open(self.file, "w") as file:
                    json.dump(self.done, file)
        """,
    )
    misspelled_entry = "{type: 'code.py:CompletionLog', fil: out}"
    project.write("spec.yaml", f"run: code.py:train\ncallbacks: [{misspelled_entry}]")
    assert "Did you mean 'file'" in project.run_cli("run", "spec.yaml", status=2).stderr
    assert not (project.path / "tune_results").exists()
    project.run_cli(
        "run", "spec.yaml", "--set", "callbacks=[{type: 'code.py:CompletionLog', file: out}]"
    )
    project.run_cli("resume", "--set", "num_samples=2")
    assert json.loads((project.path / "out").read_text()) == ["00000", "resumed", "00001"]


def test_tracker_without_extra_is_rejected_before_writing(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(tune.TuneError, match=r"pip install '\.\[tensorboard\]'"):
        tune.run(yield_fifty_results, callbacks=["tensorboard"])
    assert os.listdir() == []


def test_callback_with_unknown_hook_gets_note(capsys):
    class MisnamedHooks(tune.Callback):
        def on_trial_results(self, **info): ...

        def log_trial_end(self, trial): ...

        def on_trial_start(self, **info): ...

    tune.run(lambda config: {"a": 1}, callbacks=[MisnamedHooks()], verbose=0)
    stderr = capsys.readouterr().err
    assert "on_trial_results is not" in stderr and "mean 'on_trial_result'" in stderr
    assert "Extend LoggerCallback" in stderr and stderr.count("not a callback hook") == 2
