"""Whether a function can checkpoint is decided from its source and the objects that it uses."""

import functools
import sys
from types import ModuleType, SimpleNamespace

import pytest

from tunecli.model.pickling import dumps
from tunecli.worker.checkpoint_detection import (
    can_function_checkpoint,
    pickle_mentions_checkpoints,
    source_mentions_checkpoints,
)

HELPER = "import tunecli\ndef load(): return tunecli.get_checkpoint()\n"
UNASSIGNED_CLOSURE = """
def make():
    def train(config): return unassigned
    return train
    unassigned = 1
train = make()
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def train(config): return 1", False),
        ("checkpoint_dir = 'models'\ndef train(config): return checkpoint_dir", False),
        ("def train(config, checkpoint_dir=None): return 1", True),
        ("import tunecli\ndef train(config): tunecli.checkpoint_dir (1)", True),
        ("from tunecli import get_checkpoint as load\ndef train(config): load()", True),
        (HELPER + "def train(config): return 1", False),
        (HELPER + "def train(config): load()", True),
        (HELPER + "STEPS = {'load': load}\ndef train(config): STEPS['load']()", True),
        (HELPER + "train = partial(lambda step, config: step(), load)", True),
        (HELPER + "class Model: pass\ndef train(config): Model()", True),
        (HELPER + "def train(config):\n import user_helpers", True),
        (HELPER + UNASSIGNED_CLOSURE, False),
    ],
)
def test_can_function_checkpoint_follows_references(monkeypatch, source, expected):
    module = ModuleType("user_module")
    module.partial = functools.partial
    monkeypatch.setitem(sys.modules, "user_module", module)
    exec(source, vars(module))
    config = SimpleNamespace(
        mentions_checkpoints=source_mentions_checkpoints(source.encode()),
        user_packages={"user_module", "user_helpers"},
    )
    assert can_function_checkpoint(module.train, config) is expected


def test_pickle_mentions_checkpoints_reads_functions_pickled_by_value():
    assert pickle_mentions_checkpoints(dumps(lambda api: api.get_checkpoint()))
    assert pickle_mentions_checkpoints(dumps(lambda api: api.checkpoint_dir(1)))
    assert not pickle_mentions_checkpoints(dumps(lambda api: api.report(score=1)))
