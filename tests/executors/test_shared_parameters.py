import tunecli as tune

SOURCE = """
import random

class Split:
    def __init__(self):
        self.value = random.random()

def load():
    print("loading")
    with open("loads.txt", "a") as file:
        file.write("x")
    return Split()

def fail():
    raise FileNotFoundError("train.csv")
"""


def test_with_parameters_loads_once_and_equally_on_resume(project):
    project.write("data/source.py", SOURCE)
    project.write("train.py", "def train(config, data): return {'value': data.value}")
    spec = "{run: 'train.py:train', num_samples: 3, with_parameters: {data: 'data/source.py:load'}}"
    project.write("spec.yaml", spec)
    project.run_cli_json("run", "spec.yaml")
    assert (project.path / "loads.txt").read_text() == "x"
    project.run_cli("resume", "tune_results/spec", "--set", "num_samples=4")
    values = [results[0]["value"] for results in project.read_results()]
    assert values == values[:1] * 4

    override = "with_parameters.data=data/source.py:fail"
    error = project.run_cli("run", "spec.yaml", "--set", override, status=2).stderr
    assert "with_parameters.data" in error
    assert "train.csv" in error


def test_with_parameters_accepts_function_for_class(tmp_path):
    class Model(tune.Trainable):
        def setup(self, config, data):
            self.data = data

        def step(self):
            return {"total": sum(self.data), "done": True}

    loaders = {"data": lambda: list(range(1000))}
    analysis = tune.run(Model, with_parameters=loaders, local_dir=tmp_path, verbose=0)
    assert analysis.trials[0].last_result["total"] == 499500
