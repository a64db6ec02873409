"""A forked or spawned worker is indistinguishable from a fresh interpreter."""

import gzip
import json
import os
import py_compile
from pathlib import Path

import pytest


@pytest.fixture(params=["fork", "spawn"])
def run_trials(project, request):
    def run_trials(code, samples=3, reference="code/t.py:train", **keys):
        project.write("code/t.py", code)
        spec = {"run": reference, "num_samples": samples, "start_method": request.param, **keys}
        project.write("spec.json", json.dumps(spec))
        project.run_cli("run", "spec.json", "-j", 1, "--cpus", 2)
        return [rows[-1] for rows in project.read_results()]

    return run_trials


def test_trial_gets_fresh_module_state_and_generators(project, run_trials):
    project.write("code/sibling.py", "CALLS = []")
    project.write("code/helpers/inner.py", "import sibling\nVALUE = 4")
    rows = run_trials(
        """
        import os, signal, sys, numpy, sibling
        from helpers import inner
        GENERATOR = numpy.random.default_rng()
        AT_IMPORT = os.getpid()
        def train(config):
            sibling.CALLS.append(1)
            return {
                "calls": len(sibling.CALLS) * inner.VALUE,
                "draw": GENERATOR.random(),
                "imported_here": AT_IMPORT == os.getpid(),
                "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
                "stdin": sys.stdin.read(),
            }
        """
    )
    assert {(r["calls"], r["imported_here"], r["stdin"], *r["blocked"]) for r in rows} == {
        (4, True, "")
    }
    assert len({row["draw"] for row in rows}) == len({row["pid"] for row in rows}) == 3


@pytest.mark.parametrize(
    "preamble",
    [
        "import os\nos.environ['OPENBLAS_NUM_THREADS'] = '2'\nimport numpy",
        "import setting\nsetting.apply()\nimport numpy",
        "import applying\nimport numpy",
    ],
)
def test_library_sees_environment_set_before_import(project, run_trials, preamble):
    project.write(
        "code/setting.py", "import os\ndef apply(): os.environ.update(OPENBLAS_NUM_THREADS='2')"
    )
    project.write("code/applying.py", "import setting\ndef other(): pass\nsetting.apply()")
    rows = run_trials(
        f"{preamble}\nimport os, threadpoolctl\n"
        "def train(config):\n"
        "    threads = threadpoolctl.threadpool_info()[0]['num_threads']\n"
        "    return {'is_expected': threads == min(2, len(os.sched_getaffinity(0)))}"
    )
    assert [row["is_expected"] for row in rows] == [True] * 3


def test_exit_finishes_threads_handlers_and_files(project, run_trials):
    run_trials(
        """
        import atexit, ctypes, gzip, threading
        unflushed = open("unflushed", "w")
        packed = gzip.open("packed.gz", "wt")
        atexit.register(lambda: unflushed.write(" atexit"))
        class Finalised:
            def __del__(self, write=open("deleted", "wb", 0).write):
                write(b"yes")
        finalised = Finalised()
        def late():
            threading.main_thread().join()
            unflushed.write("thread")
        def train(config):
            packed.write("packed")
            ctypes.CDLL(None).printf(b"from C")
            threading.Thread(target=late).start()
            while True:
                yield {}
        """,
        samples=1,
        stop={"training_iteration": 1},
    )
    [directory] = project.list_trial_directories()
    assert (directory / "unflushed").read_text() == "thread atexit"
    assert gzip.decompress((directory / "packed.gz").read_bytes()) == b"packed"
    assert (directory / "deleted").read_text() == "yes"
    assert (directory / "output.log").read_text() == "from C"


def test_trial_can_use_multiprocessing_and_joblib(run_trials):
    [row] = run_trials(
        """
        import multiprocessing, joblib
        def square(x):
            return x * x
        def train(config):
            found = {}
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    found[method] = pool.map(square, [2, 3])
            found["joblib"] = joblib.Parallel(2)(joblib.delayed(square)(x) for x in (2, 3))
            return found
        """,
        samples=1,
    )
    assert row["fork"] == row["spawn"] == row["joblib"] == [4, 9]


def test_trainable_in_package_supports_relative_imports(project, run_trials):
    project.write("code/pkg/__init__.py", "")
    project.write("code/pkg/other.py", "VALUE = 3")
    project.write("code/pkg/m.py", "from . import other\ndef f(config): return other.VALUE")
    assert run_trials("", samples=1, reference="code/pkg/m.py:f")[0]["_metric"] == 3


def test_source_edit_does_not_affect_running_experiment(run_trials):
    rows = run_trials(
        """
        def train(config):
            open(__file__, "w").write("def train(config): return 2")
            return 1
        """,
        samples=5,
    )
    assert [row["_metric"] for row in rows] == [1] * 5


def test_trial_ignores_stale_bytecode(project, run_trials):
    source = project.write("code/sibling.py", "VALUE = 1")
    times = (source.stat().st_atime_ns, source.stat().st_mtime_ns)
    py_compile.compile(source)
    source.write_text("VALUE = 2")  # The same size and time, which is all that Python checks.
    os.utime(source, ns=times)
    [row] = run_trials("import sibling\ndef train(config): return sibling.VALUE", samples=1)
    assert row["_metric"] == 2


@pytest.mark.parametrize("fault", ["never checked", "damaged"])
def test_trial_ignores_unchecked_or_damaged_bytecode(project, fault):
    source = project.write("t.py", "def train(config): return 1")
    mode = "CHECKED_HASH" if fault == "damaged" else "UNCHECKED_HASH"
    bytecode = py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode[mode])
    if fault == "damaged":
        Path(bytecode).write_bytes(Path(bytecode).read_bytes()[:16] + b"N")
    else:
        source.write_text("def train(config): return 2")
    os.utime(bytecode, ns=(0, source.stat().st_ctime_ns + 10**9))
    project.write("spec.yaml", "run: t.py:train")
    project.run_cli("run", "spec.yaml")
    assert project.read_results()[0][0]["_metric"] == (1 if fault == "damaged" else 2)


def test_run_shows_compiler_warnings_and_defines_no_extra_subclass(project):
    code = "import tunecli\nassert (0, '')\nN = len(tunecli.Trainable.__subclasses__())"
    project.write("t.py", f"{code}\ndef train(config): return N")
    project.write("spec.yaml", "run: t.py:train")
    assert "t.py:2: SyntaxWarning" in project.run_cli("run", "spec.yaml").stderr
    assert project.read_results()[0][0]["_metric"] == 1  # DurableTrainable.


@pytest.mark.slow
def test_trial_supports_openmp_at_import_and_dataloader(run_trials):
    rows = run_trials(
        """
        import sys, torch, tunecli
        WARM = (torch.ones(400, 400) @ torch.ones(400, 400)).sum()
        def train(config):
            seeded = torch.initial_seed() == tunecli.get_context().seed
            loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2)
            weight = torch.ones(400, 400, requires_grad=True)
            return {
                "sum": sum(batch.sum() for batch in loader),
                "product": (weight @ weight).mean(),
                "threads": torch.get_num_threads(),
                "draw": torch.rand(1),
                "as_usual": seeded and not hasattr(sys, "tracebacklimit"),
            }
        """,
        samples=2,
        resources_per_trial={"cpu": 2},
    )
    assert {(row["sum"], row["product"], row["threads"]) for row in rows} == {(28, 400, 2)}
    assert rows[0]["draw"] != rows[1]["draw"]
    assert all(row["as_usual"] for row in rows)


def write_library(project, body):
    project.write("site-packages/heavy.py", f"import os\nIMPORTED_BY = os.getpid()\n{body}")
    return {"PYTHONPATH": str(project.path / "site-packages")}


@pytest.mark.parametrize("top", ["import heavy", ""])
def test_library_is_imported_once_even_inside_function(project, top):
    project.write(
        "t.py", f"{top}\ndef train(config):\n    import heavy\n    return heavy.IMPORTED_BY"
    )
    project.write("spec.yaml", "run: t.py:train\nnum_samples: 6")
    project.run_cli("run", "spec.yaml", "-j", 1, env=write_library(project, ""))
    importers = [rows[0]["_metric"] for rows in project.read_results()]
    assert len(set(importers if top else importers[1:])) == 1


def test_experiments_with_same_trainable_use_same_fork_server(project):
    code = "return {'by': heavy.IMPORTED_BY, 'in': tunecli.get_context().get_experiment_name()}"
    project.write("t.py", f"import heavy, tunecli\ndef train(config): {code}")
    project.write("spec.yaml", "a: {run: 't.py:train'}\nb: {run: 't.py:train'}")
    project.run_cli("run", "spec.yaml", env=write_library(project, ""))
    [[a]], [[b]] = project.read_results("a"), project.read_results("b")
    assert (a["in"], b["in"], a["by"]) == ("a", "b", b["by"])


def test_library_that_starts_thread_disables_fork(project):
    body = "import threading as t\nT = t.Thread(target=t.Event().wait, daemon=True)\nT.start()"
    project.write("t.py", "import heavy\ndef train(config): return {'alive': heavy.T.is_alive()}")
    project.write("spec.yaml", "run: t.py:train\nnum_samples: 2")
    project.run_cli("run", "spec.yaml", env=write_library(project, body))
    assert [rows[0]["alive"] for rows in project.read_results()] == [True, True]


def test_library_crash_on_import_is_reported_once(project):
    project.write("t.py", "import heavy\ndef train(config): pass")
    project.write("spec.yaml", "run: t.py:train\nnum_samples: 2")
    process = project.run_cli(
        "run", "spec.yaml", env=write_library(project, "os.abort()"), status=2
    )
    assert "SIGABRT" in process.stderr


def test_entry_point_cache_detects_new_path_entry(run_trials):
    rows = run_trials(
        """
        import os, sys
        from importlib import metadata
        def names(group):
            return [point.name for point in metadata.entry_points(group=group)]
        def train(config):
            before = names("toys")
            os.makedirs("site/toy-1.dist-info")
            with open("site/toy-1.dist-info/entry_points.txt", "w") as file:
                file.write("[toys]\\nball = toy:ball")
            usual = "pytest" in names("console_scripts")
            sys.path.append("site")
            return {"before": before, "after": names("toys"), "usual": usual}
        """
    )
    assert [(r["before"], r["after"], r["usual"]) for r in rows] == [([], ["ball"], True)] * 3


def test_entry_point_cache_detects_new_package_in_existing_directory(project):
    project.write(
        "t.py",
        """
        import heavy, os
        from importlib import metadata
        def train(config):
            directory = os.path.dirname(heavy.__file__) + "/toy-1.dist-info"
            os.mkdir(directory)
            with open(directory + "/entry_points.txt", "w") as file:
                file.write("[toys]\\nball = toy:ball")
            return len(metadata.entry_points(group="toys"))
        """,
    )
    project.write("spec.yaml", "run: t.py:train")
    project.run_cli("run", "spec.yaml", env=write_library(project, "import importlib.metadata"))
    assert project.read_results()[0][0]["_metric"] == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_syntax_error_is_reported_with_line(project, method):
    project.write("t.py", "import os\ndef train(config:\n")
    project.write("spec.yaml", f"run: t.py:train\nstart_method: {method}")
    stderr = project.run_cli("run", "spec.yaml", status=2).stderr
    assert 't.py", line 2' in stderr and "SyntaxError" in stderr and "references.py" not in stderr


def test_file_lock_is_released_before_next_trial_starts(project, run_trials, tmp_path):
    rows = run_trials(
        f"""
        import fcntl, os, sys
        def train(config):
            lock = os.open({str(tmp_path / "lock")!r}, os.O_CREAT | os.O_RDWR)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sys.large_buffer = b"x" * (300 << 20)  # An exit frees this before it closes files.
            return {{"locked": True}}
        """
    )
    assert [row["locked"] for row in rows] == [True] * 3
