import io
import os
import sys
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location

import cloudpickle
import pytest

import tunecli as tune
from tunecli.store.pickles import Unpickler

SOURCE = """
import threading
import tunecli as tune

CONNECTION = threading.Lock()

def fine(config):
    return 7

class Holder:
    def __init__(self):
        self.itself, self.fine, self.guard = self, [1, 2], threading.Lock()

    def train(self, config):
        pass

def with_a_closure():
    harmless, writer = 3, (n for n in range(3))
    return lambda config: (harmless, writer)

def with_a_global(config):
    return [CONNECTION for _ in config]

def through_a_helper(config):
    return with_a_global(config) or through_a_helper(config)

class WithAGlobal(tune.Trainable):
    def step(self):
        super().step()
        return CONNECTION
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    """A module that no other process could import, as pytest's and notebooks' often are."""
    (tmp_path / "code").mkdir()
    path = tmp_path / "code/unimportable.py"
    path.write_text(SOURCE)
    spec = spec_from_file_location("unimportable", path)
    module = module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "unimportable", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("select_trainable", "variable", "expected_path"),
    [
        (
            lambda module: module.with_a_closure(),
            "writer",
            "captured variable 'writer': cannot pickle 'generator'",
        ),
        (
            lambda module: module.through_a_helper,
            "CONNECTION",
            "'with_a_global' > global variable 'CONNECTION'",
        ),
        (
            lambda module: module.WithAGlobal,
            "CONNECTION",
            "attribute 'step' > global variable 'CONNECTION'",
        ),
        (
            lambda module: partial(print, end=module.Holder()),
            "end",
            "argument 'end' > attribute 'guard'",
        ),
        (lambda module: lambda config, lock=module.CONNECTION: 1, "lock", "argument 'lock'"),
        (lambda module: module.Holder().train, "self", "argument 'self' > attribute 'guard'"),
    ],
)
def test_diagnose_serialization_names_unpicklable_variable(
    code, select_trainable, variable, expected_path, capsys
):
    assert tune.diagnose_serialization(select_trainable(code)) == {variable}
    assert expected_path in capsys.readouterr().out


def test_run_pickles_unimportable_module_by_value(code):
    assert tune.diagnose_serialization(code.fine) is True
    assert tune.run(code.fine, mode="max").best_result["_metric"] == 7
    assert "unimportable" not in cloudpickle.list_registry_pickle_by_value()


def test_run_rejects_unpicklable_object_before_writing(code):
    with pytest.raises(tune.TuneError, match="captured variable 'writer'"):
        tune.run(code.with_a_closure())
    tune.register_env("locked", code.with_a_global)
    with pytest.raises(tune.TuneError, match=r"environment 'locked'(.|\n)*'CONNECTION'"):
        tune.run(lambda config: 1)
    assert os.listdir() == ["code"]


def test_unpickler_does_not_modify_live_class():
    calls = []

    class Recorder:
        def record_call(self):
            calls.append(1)

    Unpickler(io.BytesIO(cloudpickle.dumps(Recorder()))).load()
    Recorder().record_call()
    assert calls == [1]


def test_diagnose_serialization_accepts_shadowed_library(tmp_path, monkeypatch):
    import psutil

    (tmp_path / "psutil.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert tune.diagnose_serialization(lambda config: psutil.cpu_count()) is True
