import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.model import events, json_lines
from tunecli.model.errors import TuneError
from tunecli.model.trial import Point
from tunecli.store import journal
from tunecli.store.pickles import PickleStore
from tunecli.store.reader import read_snapshot

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1/results/spec"

KEYS = st.text(max_size=4) | st.sampled_from(["$tuple", "$items", "$object"]) | st.integers()
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters())
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(config=st.dictionaries(KEYS, VALUES))
def test_journal_round_trips_any_config(tmp_path_factory, config):
    directory = str(tmp_path_factory.getbasetemp())
    event = events.Created(0, 1.0, Point("key", config), 1, "name", "trial")
    line = journal.encode_events([event], PickleStore(directory).put_object)
    assert line.count(b"\n") == 1
    assert repr(journal.decode_event(line, PickleStore(directory).load_object)) == repr(event)


def test_json_lines_writes_non_finite_numbers_like_ray():
    assert json_lines.dumps([float("nan"), float("-inf"), None]) == b"[NaN,-Infinity,null]"


@pytest.fixture(scope="module")
def experiment_copy(tmp_path_factory):
    return Path(shutil.copytree(FIXTURE, tmp_path_factory.mktemp("copy") / "spec"))


@settings(max_examples=400)
@given(st.data())
def test_damaged_journal_replays_or_names_its_line(experiment_copy, data):
    text = (FIXTURE / "journal.jsonl").read_bytes()
    start = data.draw(st.integers(0, len(text)))
    inserted = data.draw(st.binary(max_size=4) | st.sampled_from([b"9", b"-1", b"\n", b"[" * 9999]))
    damaged = text[:start] + inserted + text[start + data.draw(st.integers(0, 600)) :]
    (experiment_copy / "journal.jsonl").write_bytes(damaged)
    try:
        trials = read_snapshot(str(experiment_copy)).state.trials
    except TuneError as error:
        line = int(re.search(r"journal.jsonl:(\d+): this record is damaged", str(error))[1])
        assert line > text[:start].count(b"\n")
    else:
        assert len(trials) >= text[:start].count(b'"Created"') - 1


def test_replay_defers_line_completed_during_read(tmp_path):
    first = journal.encode_events([events.Opened(1.0, None)], repr)
    second = journal.encode_events([events.Opened(2.0, None)], repr)
    path = tmp_path / "journal.jsonl"
    path.write_bytes(first + second[:9])
    end_offset = journal.replay_journal(str(tmp_path), lambda _: path.write_bytes(first + second))
    assert end_offset == len(first)
