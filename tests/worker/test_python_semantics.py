"""A trial behaves as the same code does when Python runs it directly."""

import ast
import json
import subprocess
import sys
import textwrap

import pytest

from tunecli.worker.setup_code import SetupDetector

needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs `lazy import`")


def run_program(project, source, *options, arguments=(), env=None):
    """Return the JSON value on the last line that the program prints."""
    project.write("main.py", source)
    process = subprocess.run(
        [sys.executable, *options, "main.py", *arguments],
        cwd=project.path,
        env=project.env | (env or {}),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def write_library(project, source):
    project.write("site-packages/library.py", source)
    return {"PYTHONPATH": str(project.path / "site-packages")}


def test_main_definitions_can_be_pickled_in_a_trial_and_after_a_resume(project):
    source = """
        import json, multiprocessing, pickle, tunecli
        from concurrent.futures import ProcessPoolExecutor

        class Model:
            weight = 3

        class Activation:
            pass

        def square(x):
            return x * x

        def train(config):
            with open("model.pkl", "wb") as file:
                pickle.dump([Model(), config["activation"]()], file)
            with multiprocessing.Pool(1) as pool, ProcessPoolExecutor(1) as executor:
                return {"total": sum(pool.map(square, [2])) + sum(executor.map(square, [3]))}

        if __name__ == "__main__":
            [trial] = tunecli.run(train, name="spec", config={"activation": Activation}).trials
            with open(f"{trial.logdir}/model.pkl", "rb") as file:
                model, activation = pickle.load(file)
            print(json.dumps([type(model) is Model, type(activation) is Activation]))
    """
    assert run_program(project, source) == [True, True]
    project.run_cli("resume", "--set", "num_samples=2")
    assert [rows[0]["total"] for rows in project.read_results()] == [13, 13]


@pytest.mark.parametrize("location", ["program", "trial"])
def test_user_start_method_overrides_default(project, location):
    source = """
        import json, multiprocessing, os, sys, tunecli
        LOCATION, IMPORTER = sys.argv[1], os.getpid()

        def is_imported_here(_):
            return IMPORTER == os.getpid()

        def train(config):
            if LOCATION == "trial":
                multiprocessing.set_start_method("spawn")
            with multiprocessing.Pool(1) as pool:
                return {"spawned": pool.map(is_imported_here, [0])[0]}

        if __name__ == "__main__":
            if LOCATION == "program":
                multiprocessing.set_start_method("spawn")
            print(json.dumps(tunecli.run(train).trials[0].last_result["spawned"]))
    """
    assert run_program(project, source, arguments=[location]) is True


@pytest.mark.slow
def test_loader_workers_are_forks_and_saved_model_loads(project):
    source = """
        import json, multiprocessing, os, torch, tunecli

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index, torch.imported_by == os.getppid()

        class Net(torch.nn.Linear):
            pass

        def multiply(size):
            return float((torch.ones(size, size) @ torch.ones(size, size)).mean())

        def train(config):
            torch.imported_by = os.getpid()
            [(indices, forked)] = torch.utils.data.DataLoader(Data(), 4, num_workers=2)
            multiply(500)  # Starts OpenMP's threads, which a fork lacks.
            with multiprocessing.Pool(1) as pool:
                product = pool.apply(multiply, [500])
            torch.save(Net(2, 1), "model.pt")
            return {"values": [int(indices.sum()), bool(forked.all()), product]}

        if __name__ == "__main__":
            [trial] = tunecli.run(
                train, resources_per_trial={"cpu": 2}, cpus=2, trial_timeout_s=200
            ).trials
            model = torch.load(f"{trial.logdir}/model.pt", weights_only=False)
            print(json.dumps([*trial.last_result["values"], type(model) is Net]))
    """
    assert run_program(project, source) == [6, True, 500, True]


def test_annotations_stay_deferred(project):
    source = """
        import dataclasses, json, typing, tunecli
        if typing.TYPE_CHECKING:
            from missing import Config

        @dataclasses.dataclass
        class Unresolved:
            config: Config

        class Options:
            rate: float = 0.1

        def train(config: Config, data: Config):
            return {"type": typing.get_type_hints(Options)["rate"].__name__, **vars(Unresolved(2))}

        result = tunecli.run(tunecli.with_parameters(train, data=1)).trials[0].last_result
        print(json.dumps(result["type"]))
    """
    assert run_program(project, source) == "float"


def test_script_sees_annotations_of_its_globals(project):
    source = """
        import json, sys, typing
        rate: float = 0.1
        print(json.dumps({"names": list(typing.get_type_hints(sys.modules[__name__]))}))
    """
    project.write("t.py", source)
    project.write("spec.json", json.dumps({"command": [sys.executable, "t.py"]}))
    project.run_cli("run", "spec.json")
    assert project.read_results()[0][0]["names"] == ["rate"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_interpreter_options_reach_functions_but_not_commands(project, method):
    project.write("t.py", "import json\nprint(json.dumps({'debug': __debug__}))")
    source = f"""
        import json, sys, tunecli

        def train(config):
            return {{"flags": [sys.flags.optimize, sys._xoptions, sys.warnoptions]}}

        [function] = tunecli.run(train, start_method="{method}").trials
        spec = {{"command": [sys.executable, "t.py"], "start_method": "{method}"}}
        [script] = tunecli.run_experiments({{"script": spec}})
        print(json.dumps([*function.last_result["flags"], script.last_result["debug"]]))
    """
    actual = run_program(project, source, "-O", "-X", "utf8", "-W", "ignore")
    assert actual == [1, {"utf8": True}, ["ignore"], True]


@needs_lazy_imports
def test_lazy_import_is_not_preloaded(project):
    env = write_library(project, "import os\nMODE = os.environ.get('MODE')")
    source = """
        import json, os, tunecli
        lazy import library
        lazy import xml.dom.minidom
        lazy from colorsys import rgb_to_hls as convert

        def train(config):
            os.environ["MODE"] = "set"
            return {"values": [library.MODE, xml.dom.minidom.__name__, convert.__name__]}

        if __name__ == "__main__":
            runs = [tunecli.run(run, num_samples=3, jobs=1) for run in (train, "main.py:train")]
            print(json.dumps([trial.last_result["values"] for run in runs for trial in run.trials]))
    """
    assert run_program(project, source, env=env) == [["set", "xml.dom.minidom", "rgb_to_hls"]] * 6


SETUP_PROGRAMS = {
    "module": "sys.mode = 'set'\nimport library\ndef train(config): return library.RESULT",
    "function": "def train(config):\n sys.mode = 'set'\n import library\n return library.RESULT",
    "module, then function": (
        "sys.mode = 'set'\ndef train(config):\n import library\n return library.RESULT"
    ),
    "caller": (
        "def load():\n return __import__('library')\n"
        "def train(config):\n setattr(sys, 'mode', 'set')\n return load().RESULT"
    ),
}


@pytest.mark.parametrize("source", SETUP_PROGRAMS.values(), ids=SETUP_PROGRAMS)
def test_preloading_never_precedes_setup(project, source):
    env = write_library(project, "import sys\nRESULT = {'mode': getattr(sys, 'mode', 'unset')}")
    main = "if __name__ == '__main__': print(json.dumps(train({})))"
    project.write("t.py", f"import json, sys\n{source}\n{main}")
    experiments = {
        "function": {"run": "t.py:train", "num_samples": 3},
        "script": {"command": [sys.executable, "t.py"], "num_samples": 3},
    }
    project.write("spec.json", json.dumps(experiments))
    project.run_cli("run", "spec.json", "-j", 1, env=env)
    for name in experiments:
        assert [rows[0]["mode"] for rows in project.read_results(name)] == ["set"] * 3


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import logging as log\nlogger = log.getLogger(__name__)", False),
        ("from pathlib import Path\nROOT = Path(__file__).resolve().parent", False),
        ("import argparse\nparser = argparse.ArgumentParser()\nparser.parse_args()", False),
        ("import dataclasses\n@dataclasses.dataclass\nclass A:\n  x: f() = 1", False),
        ("def double(x):\n  return 2 * x\nSIZE = double(4)", False),
        ("def unused():\n  configure()", False),
        ("import os\nenv = os.environ\nenv['A'] = '1'", True),
        ("import logging\nlogging.basicConfig()", True),
        ("from random import seed as len\nlen(0)", True),
        ("from sys import path\npath += ['.']", True),
        ("def apply():\n  configure()\napply()", True),
        ("def apply(f):\n  configure()\n@apply\ndef g(): pass", True),
        ("class A:\n  configure()", True),
        ("def f(x=configure()): pass", True),
    ],
)
def test_setup_detector_classifies_statements(source, expected):
    module = ast.parse(f"{source}\nimport library")
    assert SetupDetector(module).has_setup_before(module.body[-1].lineno) is expected


def test_setup_detector_counts_earlier_iterations_and_methods():
    source = """
        def train(config):
            for epoch in range(2):
                if epoch:
                    import in_loop
                configure()
        class Model:
            def setup(self, config):
                import in_setup
                configure(); import after_call
            def step(self):
                import in_step
    """
    module = ast.parse(textwrap.dedent(source))
    imports = [node for node in ast.walk(module) if isinstance(node, ast.Import)]
    detector = SetupDetector(module)
    early = [node.names[0].name for node in imports if not detector.has_setup_before(node.lineno)]
    assert early == ["in_setup"]
