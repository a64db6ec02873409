"""A trainable whose history depends on every restore, and which a test can block at any step."""

import json
import tempfile
from pathlib import Path

import yaml

from tests.support.processes import wait_until

CODE = """
    import json, os, time
    import tunecli

    def wait_at_gate(name):
        '''If the test has closed the gate, record the arrival and wait until it opens.'''
        path = os.path.join(os.environ["GATES"], name)
        if os.path.exists(path + ".closed"):
            open(path + ".reached", "w").close()
            while os.path.exists(path + ".closed"):
                time.sleep(0.01)

    class Walk(tunecli.Trainable):
        def setup(self, config):
            self.position = 0

        def step(self):
            wait_at_gate(f"step-{int(self.trial_id)}-{self.iteration + 1}")
            self.position += self.config["stride"] * (self.iteration + 1)
            return {"position": self.position, "gpus": os.getenv("CUDA_VISIBLE_DEVICES")}

        def save_checkpoint(self, directory):
            with open(os.path.join(directory, "position"), "w") as file:
                file.write(str(self.position))
            with open(os.path.join(directory, "padding"), "wb") as file:
                file.truncate(self.config.get("padding", {}).get(str(self.iteration), 0))

        def load_checkpoint(self, directory):
            with open(os.path.join(directory, "position")) as file:
                self.position = json.load(file)

    class DurableWalk(Walk, tunecli.DurableTrainable):
        pass
"""


class Scenario:
    def __init__(self, project, cluster, strides=(1, 2), **spec):
        self.project = project
        self.cluster = cluster
        self.gates = Path(tempfile.mkdtemp(dir=cluster.directory))
        project.env["GATES"] = str(self.gates)
        project.write("walk.py", CODE)
        spec = {
            "run": "walk.py:Walk",
            "config": {"stride": {"grid_search": list(strides)}, **spec.pop("config", {})},
            "stop": {"training_iteration": 6},
            "checkpoint_freq": 2,
            "metric": "position",
            "mode": "max",
            "seed": 0,
            "env_vars": {"GATES": "${GATES}", **spec.pop("env_vars", {})},
            **spec,
        }
        if "command" in spec:
            del spec["run"], spec["checkpoint_freq"], spec["stop"]
        project.write("spec.yaml", yaml.safe_dump(spec))
        self.directory = project.path / "tune_results" / "spec"

    def start_run(self, *command, **options):
        command = command or ("run", "spec.yaml")
        arguments = (*command, *self.cluster.run_options, "--format", "json")
        self.process = self.project.start(*arguments, **options)

    def wait_for_success(self):
        """Return the notes. Standard output must hold only the summary."""
        output, notes = self.process.communicate()
        assert self.process.returncode == 0, notes
        assert list(json.loads(output)["experiments"][0]["counts"]) == ["TERMINATED"]
        assert not list(self.directory.rglob(".partial_*"))
        return notes

    def block_step(self, trial, step):
        (self.gates / f"step-{trial}-{step}.closed").touch()

    def wait_until_blocked(self, trial, step):
        self.wait_for((self.gates / f"step-{trial}-{step}.reached").exists)

    def unblock_steps(self):
        for gate in self.gates.glob("*.closed"):
            gate.unlink()

    def wait_for(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.process.communicate()
            return condition()

        return wait_until(check_condition)

    def read_events(self, kind, **fields):
        journal = self.directory / "journal.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        expected = {"event": kind, **fields}.items()
        return [event for event in map(json.loads, lines) if expected <= event.items()]

    def wait_for_results(self, trial, count):
        self.wait_for(lambda: len(self.read_events("Reported", trial=trial)) >= count)

    def kill_node_and_finish(self, trial):
        """Kill the node of `trial`, and open the gates once the runner has noticed."""
        self.cluster.kill_node(self.get_trial_nodes(trial)[-1])
        self.wait_for(lambda: self.read_events("Requeued", trial=trial, lost=True))
        self.unblock_steps()
        self.wait_for_success()

    def get_restored_result_counts(self):
        return [event["rows"] for event in self.read_events("Restored")]

    def get_trial_nodes(self, trial):
        return [event.get("node", "") for event in self.read_events("Started", trial=trial)]

    def read_histories(self, name="spec"):
        return [
            [(row["training_iteration"], row["position"]) for row in rows]
            for rows in self.project.read_results(name)
        ]

    def run_local_baseline(self):
        """Return the histories of the same spec, run on this machine."""
        self.project.run_cli(
            "run", "spec.yaml", "-q", "-j1", "--local-dir", "tune_results/baseline"
        )
        return self.read_histories("baseline/spec")


def get_expected_history(stride, steps=6):
    return [(step, stride * step * (step + 1) // 2) for step in range(1, steps + 1)]
