import json
import os
import random
import subprocess
import sys
import venv

import pytest

from tunecli.worker.protocol import Job
from tunecli.worker.scripts.program import CommandResolver

PRINTS_ENVIRONMENT = """
    import atexit, json, multiprocessing, os, pickle, signal, sys, threading
    import helper, extra

    class Noisy:
        def __del__(self):
            print("deleted")

    def square(x):
        return x * x

    if __name__ == "__main__":
        noisy, unclosed = Noisy(), open(os.environ["NOTE"], "w")
        unclosed.write("kept")
        atexit.register(print, "atexit")
        sys.stdout.reconfigure(encoding="utf-8")
        print(__file__, __package__, __spec__ and __spec__.name, type(__loader__))
        print(sorted(globals()))
        print(sys.argv, sys.orig_argv[1:], sys.path, sys.executable, os.getcwd(), helper.__file__)
        print(signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGCHLD))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))
        print(sys.stdout.isatty(), sys.stdout.name, sys.stdin.read(), os.listdir("/dev/fd"))
        print(pickle.loads(pickle.dumps(square)) is square)
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.map(square, [2, 3]))
        main = threading.main_thread()
        threading.Thread(target=lambda: (main.join(), print("thread"))).start()
        sys.exit(260)
"""


@pytest.mark.parametrize(
    ("words", "method"),
    [("./app/t.py", "auto"), ("-u -m app.t", "auto"), ("-m app", "auto"), ("app/t.py", "spawn")],
)
def test_script_environment_matches_direct_execution(project, run_script, words, method):
    for name in ("app/t.py", "app/__main__.py"):
        # multiprocessing does not import a package's __main__ in a spawned child.
        project.write(
            name,
            PRINTS_ENVIRONMENT.replace(', "spawn"', ",") if "main" in name else PRINTS_ENVIRONMENT,
        )
    for name in ("app/__init__.py", "app/helper.py", "helper.py", "src/extra.py"):
        project.write(name, "")
    note = project.path / "note"
    variables = {"NOTE": str(note), "PYTHONPATH": "src"}
    argv = [sys.executable, *words.split(), "a b", "-m"]
    direct = subprocess.run(
        argv,
        cwd=project.path,
        env=project.env | variables,
        input="",
        capture_output=True,
        text=True,
    )
    assert direct.returncode == 4, direct.stderr
    note.unlink()
    process = run_script(argv, status=1, env_vars=variables, start_method=method, log_to_file=True)
    assert "exited with status 4" in process.stderr
    assert (project.list_trial_directories()[0] / "stdout").read_text() == direct.stdout
    assert note.read_text() == "kept"


def test_fork_server_preloads_imports_of_stopped_script(project, run_script):
    script = """
        import sys
        early = {name: name in sys.modules for name in ("wave", "colorsys", "helper", "sched")}
        import importlib.util, json, time, wave, helper
        importlib.util.find_spec("sched")
        __import__("colorsys"), __import__("quopri")
        print(json.dumps(early), json.dumps(early), sep="\\n")
        time.sleep(600)
    """
    project.write("t.py", script)
    project.write("helper.py", "")
    spec = {"num_samples": 2, "stop": {"training_iteration": 1}, "finish_timeout_s": 0.1}
    run_script("python {spec_dir}/t.py", "-j1", **spec)
    [first], [second] = project.read_results()
    assert (first["wave"], first["colorsys"], second["colorsys"]) == (True, False, True)
    assert (second["helper"], second["sched"]) == (False, False)


def test_user_module_shadows_standard_library(project, run_script, read_column):
    project.write("select.py", "MINE = 1")
    project.write("t.py", "import select\nprint('{\"mine\": %d}' % select.MINE)")
    run_script("python t.py")
    assert read_column("mine") == [1]


@pytest.mark.parametrize("method", ["auto", "spawn"])
def test_trial_seed_seeds_global_generators(project, run_script, method):
    np = pytest.importorskip("numpy")
    script = """
        import json, random, sys, numpy
        draws = [random.random(), numpy.random.random()]
        print(json.dumps({"seed": int(sys.argv[1]), "draws": draws}))
    """
    project.write("t.py", script)
    run_script("python t.py {seed}", num_samples=2, start_method=method)
    for [row] in project.read_results():
        seed = row["seed"]
        assert row["draws"] == [random.Random(seed).random(), np.random.RandomState(seed).random()]


@pytest.mark.parametrize("command", ["python t.py", "python -B t.py"])
def test_report_works_mid_line_in_forked_and_spawned_script(
    project, run_script, read_column, command
):
    script = """
        import contextlib, io, tunecli
        for step in (1, 2):
            print(f"\\r{step}/2 [##  ]", end="")
            with contextlib.redirect_stdout(io.StringIO()):
                tunecli.report(step=step, directory=tunecli.get_trial_dir())
        tunecli.report({"step": 3}, checkpoint=".")
    """
    project.write("t.py", script)
    assert "{checkpoint_dir}" in run_script(command, status=1).stderr.partition(" failed: ")[2]
    assert read_column("step") == [1, 2]
    assert read_column("directory") == [str(project.list_trial_directories()[0])] * 2


def make_resolver(directory, **env_vars):
    return CommandResolver(
        Job(name="", spec_dir=str(directory), log_files=("", ""), env_vars=env_vars)
    )


def test_resolver_selects_interpreter_for_bare_name(tmp_path, monkeypatch):
    other = tmp_path / "other/bin/python"
    other.parent.mkdir(parents=True)
    other.symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(other.parent))
    assert make_resolver(tmp_path).resolve_program("python") == sys.executable
    assert make_resolver(tmp_path, PATH="other/bin").resolve_program("python") == str(other)
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "other"))
    for name, expected in (("base", sys.executable), ("mine", str(other))):
        monkeypatch.setenv("CONDA_DEFAULT_ENV", name)
        assert make_resolver(tmp_path).resolve_program("python") == expected
    monkeypatch.delenv("CONDA_PREFIX")
    (tmp_path / "uv-receipt.toml").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert make_resolver(tmp_path).resolve_program("python") == str(other)
    assert make_resolver(tmp_path).resolve_program("python3") == sys.executable


def test_resolver_uses_activated_virtual_environment(project, run_script, read_column):
    venv.create(project.path / "env", symlinks=True)
    script = "import json, sys, time\nprint(json.dumps({'prefix': sys.prefix}))\ntime.sleep(600)"
    project.write("t.py", script)
    path = {"PATH": f"{project.path}/env/bin{os.pathsep}{os.environ['PATH']}"}
    process = run_script(
        "python t.py", env=path, stop={"training_iteration": 1}, finish_timeout_s=0.1
    )
    assert read_column("prefix") == [str(project.path / "env")]
    assert "not tunecli's interpreter" in process.stderr


def test_click_script_receives_config(project, run_script, read_column):
    script = """
        import click, json

        @click.command()
        @click.option("--lr", type=float)
        @click.option("--name")
        @click.option("--bias/--no-bias", default=True)
        def main(**options):
            click.echo(json.dumps({"got": options}))

        main()
    """
    project.write("t.py", script)
    config = {"lr": -1e-7, "name": "--help me", "bias": False}
    run_script("python t.py {args}", config=config, bool_args="no-flag")
    assert read_column("got") == [config]


@pytest.mark.slow
def test_hydra_app_receives_config(project, run_script, read_column):
    pytest.importorskip("hydra")
    script = """
        import argparse, hydra, json, omegaconf

        # Hydra 1.3 has a help text that argparse rejects from Python 3.14 on.
        argparse.ArgumentParser._check_help = lambda *_: None

        @hydra.main(config_path="conf", config_name="base", version_base=None)
        def main(cfg):
            print(json.dumps({"got": omegaconf.OmegaConf.to_container(cfg, resolve=True)}))

        main()
    """
    project.write("t.py", script)
    project.write("conf/base.yaml", "defaults: [_self_, {net: small}]\nopt: {lr: 1, tags: []}")
    project.write("conf/net/small.yaml", "width: 1")
    project.write("conf/net/1.5.yaml", "width: 2")
    opt = {"lr": 1e-5, "tags": ["a,b", "007", "${x}", "it's\\", None, True]}
    run_script(
        "python t.py {overrides} hydra.output_subdir=null", config={"opt": opt, "net": "1.5"}
    )
    assert read_column("got") == [{"opt": opt, "net": {"width": 2}}]


@pytest.mark.slow
def test_torch_script_trains_with_progress_bar_and_loader_workers(project, run_script):
    pytest.importorskip("tqdm")
    script = """
        import argparse, sys, torch, tqdm
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        warm = "torch._dynamo" in sys.modules
        model = torch.nn.Linear(2, 1)
        optimiser = torch.optim.Adam(model.parameters(), parser.parse_args().lr)
        loader = torch.utils.data.DataLoader(torch.randn(64, 2), 8, num_workers=1)
        while True:
            for x in (bar := tqdm.tqdm(loader, file=sys.stdout, mininterval=0)):
                loss = (model(x) - x[:, :1]).pow(2).mean()
                optimiser.zero_grad(), loss.backward(), optimiser.step()
                bar.set_postfix(loss=9)
            print(f"loss={loss:.5f} seed={torch.initial_seed()} warm={warm}")
    """
    project.write("t.py", script)
    spec = {
        "command": "python t.py {args}",
        "config": {"lr": {"grid_search": [0.05, 0.1]}},
        "metrics_from": r"loss=(?P<loss>[\d.]+)( seed=(?P<seed>\d+) warm=(?P<warm>\w+))?",
        "stop": {"training_iteration": 6},
        "seed": 0,
    }
    project.write("spec.yaml", json.dumps(spec))
    project.run_cli("run", "spec.yaml", "-j1")
    first, second = project.read_results()
    assert all(rows[-1]["loss"] < 0.05 and len(rows) == 6 for rows in (first, second))
    assert all("seed" in row for row in first + second)
    assert first[0]["seed"] != second[0]["seed"]
    assert first[0]["warm"] == second[0]["warm"] == "True"
