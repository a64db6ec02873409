import csv
import json

from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.keys import flatten_dict
from tunecli.store.trial_files import TrialFiles

RESULTS = st.dictionaries(st.sampled_from("abc"), st.integers() | st.just({"x": 1.5}))
STEPS = st.lists(RESULTS | st.sampled_from(["flush", "revive"]) | st.integers(0, 5), max_size=25)


@given(steps=STEPS)
def test_trial_files_hold_exactly_the_history(tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("trial")
    history = []
    files = TrialFiles(str(directory))
    files.set_config({"lr": 1})
    for step in steps:
        if isinstance(step, dict):
            history.append({**step, "done": False})
            files.append_result(history[-1])
        elif isinstance(step, int):
            del history[step:]
            files.rewind_results(len(history))
        elif step == "flush":
            files.flush()
        else:
            files.mark_done()
            files.close()
            files = TrialFiles(str(directory))
            files.reopen_files({"lr": 1})
    history.append({"done": True})
    files.append_result({"done": False})
    files.flush()
    files.mark_done()
    sizes = files.close()
    lines = (directory / "result.json").read_bytes().splitlines()
    assert list(map(json.loads, lines)) == [{**row, "config": {"lr": 1}} for row in history]
    with (directory / "progress.csv").open() as file:
        table = [
            {key: value for key, value in row.items() if value} for row in csv.DictReader(file)
        ]
    assert table == [
        {key: str(value) for key, value in flatten_dict(row).items()} for row in history
    ]
    assert sizes == tuple(
        (directory / name).stat().st_size for name in ("result.json", "progress.csv")
    )
