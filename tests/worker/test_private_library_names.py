"""The private names of libraries that workers use. A test here fails if a new release drops one."""

import atexit
import dis
import inspect
import io
import linecache
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from importlib.machinery import SourceFileLoader

import cloudpickle
import pytest

from tunecli.model.pickling import is_pickled_by_value


def test_threading_has_shutdown():
    assert not inspect.signature(threading._shutdown).parameters


def test_environ_keeps_variables_in_private_data(monkeypatch):
    monkeypatch.setenv("EXAMPLE", "1")
    assert os.environ._data[b"EXAMPLE"] == b"1"


def test_atexit_has_run_exitfuncs():
    assert callable(atexit._run_exitfuncs)


def test_weakref_registry_maps_finalizer_to_its_function():
    def target():
        pass

    finalizer = weakref.finalize(target, print)
    try:
        assert weakref.finalize._registry[finalizer].func is print
    finally:
        finalizer.detach()


def test_multiprocessing_falls_back_to_private_default_context():
    context = multiprocessing.context
    assert multiprocessing.get_context.__self__ is context._default_context
    default = context.DefaultContext(multiprocessing.get_context("spawn"))
    assert default._default_context is multiprocessing.get_context("spawn")
    default._default_context = multiprocessing.get_context("fork")
    assert default.get_start_method() == "fork"


def test_popen_passes_execute_child_its_arguments_by_position(monkeypatch):
    parameters = list(inspect.signature(subprocess.Popen._execute_child).parameters)
    expected = ["self", "args", "executable", "preexec_fn", "close_fds", "pass_fds", "cwd", "env"]
    assert parameters[: len(expected)] == expected
    commands = []
    monkeypatch.setattr(
        subprocess.Popen, "_execute_child", lambda _, command, *others: commands.append(command)
    )
    subprocess.Popen(["true"])
    assert commands == [["true"]]


def test_source_loader_reads_through_io_open_code(monkeypatch):
    monkeypatch.setattr(sys.modules["_io"], "open_code", lambda path: io.BytesIO(b"replaced"))
    loader = SourceFileLoader("module", __file__)
    assert loader.get_data(__file__) == b"replaced"


def test_linecache_reads_through_updatecache(monkeypatch):
    monkeypatch.setattr(linecache, "updatecache", lambda *_: ["replaced\n"])
    assert linecache.getline("uncached.py", 1) == "replaced\n"


def test_bytecode_lists_exception_entries():
    entry = dis.Bytecode("try: f()\nfinally: g()").exception_entries[0]
    assert entry.start < entry.end <= entry.target


@pytest.mark.parametrize("source", ["def value(): pass", "class value: pass"])
def test_cloudpickle_reduction_ends_with_state_setter(source):
    namespace = {"__name__": "unimportable_module"}
    exec(source + "\nvalue.attribute = 7", namespace)
    reduction = cloudpickle.Pickler(io.BytesIO()).reducer_override(namespace["value"])
    assert is_pickled_by_value(reduction)
    constructor, arguments, state, *_, set_state = reduction
    assert state[0]["attribute"] == 7
    state[0]["attribute"] = 8
    copy = constructor(*arguments)
    set_state(copy, state)
    assert copy.attribute == 8


def test_numpy_draws_entropy_through_randbits(monkeypatch):
    numpy_random = pytest.importorskip("numpy.random")
    monkeypatch.setattr(numpy_random.bit_generator, "randbits", lambda bit_count: 7)
    assert numpy_random.SeedSequence().entropy == 7
