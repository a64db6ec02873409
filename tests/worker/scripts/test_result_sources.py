import ast
import random
import zipfile
from pathlib import Path

import pytest

from tunecli.model.plan import Script
from tunecli.worker.metric_validation import MetricValidator
from tunecli.worker.scripts import adapters
from tunecli.worker.scripts.adapter_channel import AdapterRequest
from tunecli.worker.scripts.latest_checkpoint import find_latest_checkpoint
from tunecli.worker.scripts.log_assembler import LogAssembler
from tunecli.worker.scripts.missing_results import describe_missing_results
from tunecli.worker.scripts.result_sources import ResultSources
from tunecli.worker.scripts.text_metrics import parse_named_values

PATTERN = (r"loss[ =](?P<loss>[\d.]+)",)


class ListSink:
    def __init__(self):
        self.results = []

    def open_result(self, is_saved=None):
        pass

    def close_result(self, metrics):
        self.results.append(metrics)

    def add_final_metrics(self, metrics):
        pass


@pytest.fixture
def make_sources(tmp_path):
    """Return a function that returns `ResultSources` for a script's source, and their results."""

    def build_sources(source, **script_fields):
        (tmp_path / "t.py").write_text(source)
        sink = ListSink()
        script = Script(("python",), **script_fields)
        files = [str(tmp_path / "t.py")]
        validator = MetricValidator(["loss"])
        sentinel_path = str(tmp_path / "sentinel")
        return ResultSources(script, sink, validator, print, files, sentinel_path), sink.results

    return build_sources


def test_pattern_reads_stderr_at_once(make_sources):
    sources, results = make_sources("logging.info('loss %f', loss)", metrics_from=PATTERN)
    sources.read_output(b"", b"INFO:root:loss 0.5\n")
    assert results == [{"loss": 0.5}]


def test_pattern_ignores_stderr_if_stdout_matches(make_sources):
    sources, results = make_sources("print(f'loss {loss}')", metrics_from=PATTERN)
    sources.read_output(b"", b"loss 9\n")
    sources.read_output(b"loss 1\n", b"loss 8\n")
    sources.finish_sources()
    assert results == [{"loss": 1}]


def test_held_stderr_is_read_at_exit_and_at_once_in_later_trials(make_sources):
    for expected_live_results in ([], [{"loss": 9}]):
        sources, results = make_sources("print('loss is logged')", metrics_from=PATTERN)
        sources.read_output(b"", b"loss 9\n")
        assert results == expected_live_results
        sources.finish_sources()
        assert results == [{"loss": 9}]


def test_pattern_reads_only_final_state_of_progress_bar(make_sources):
    sources, results = make_sources("", metrics_from=PATTERN)
    bar = "\r{}%|##| 1/2 [00:01<00:01, 1.0it/s, loss={}]"
    text = bar.format(50, 3) + "\n" + bar.format(50, 2) + bar.format(100, 1) + "\n"
    sources.read_output(b"", text.encode())
    assert results == [{"loss": 1}]


def test_library_is_ignored_if_script_prints_json(make_sources):
    sources, results = make_sources("print(json.dumps(row))")
    sources.handle_request(AdapterRequest("result", reader="keras", values={"loss": 9}))
    sources.read_output(b'{"loss": 1}\n', b"")
    sources.finish_sources()
    assert results == [{"loss": 1}]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "Epoch 1/5 - loss: 9e-05 - val loss: 0.4, lr=1,020",
            {"loss": 9e-05, "val_loss": 0.4, "lr": 1020},
        ),
        ("{'eval/loss': '0.31', 'name': 'a', 'x': tensor(0.5)}", {"eval/loss": 0.31, "x": 0.5}),
        ("[2027-01-02 10:11:12] INFO:root:acc=95.2% at: noon", {"acc": 95.2}),
        ("loss=1,acc=2.5", {"loss": 1, "acc": 2.5}),
    ],
)
def test_parse_named_values_reads_numbers(line, expected):
    assert parse_named_values(line) == expected


@pytest.mark.parametrize("seed", range(20))
def test_assembler_gives_each_evaluation_its_own_values(seed):
    generator = random.Random(seed)
    keys = generator.sample(["metric", "a", "b", "c"], 4)
    has_steps = generator.random() < 0.5
    results = []
    assembler = LogAssembler("metric", lambda: None, results.append)
    for epoch in range(1, 5):
        for batch in range(generator.randint(1, 3)):
            step = epoch * 100 + batch if has_steps else None
            assembler.add_values({"train": epoch + batch / 10, "epoch": epoch}, step)
        for key in keys:
            assembler.add_values({key: epoch, "epoch": epoch}, epoch if has_steps else None)
        assert epoch == 1 or len(results) == epoch
    assert [set(map(int, result.values())) for result in results] == [{1}, {2}, {3}, {4}]
    assert [len(result) for result in results] == [6] * 4


@pytest.mark.parametrize(
    ("output", "expected_parts"),
    [
        (b"epoch 1 loss=0.5\n", ["loss=0.5", "metrics_from: text"]),
        (b"loss 0.5\n", ["loss 0.5", "(?P<loss>"]),
        (b"val_error: 3\n", ["val_error: 3", "one of val_error"]),
    ],
)
def test_missing_results_message_names_setting(output, expected_parts):
    message = describe_missing_results(Script(("a",)), "loss", output, {}, str)
    assert [part for part in expected_parts if part not in message] == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["checkpoint-10/a.bin", "checkpoint-9/a.bin", "config.json"], "checkpoint-10"),
        (["checkpoint-1/a.bin", "checkpoint-1/b.bin", "checkpoint-2/a.bin"], "checkpoint-1"),
        (["checkpoint-1/model.safetensors"], None),
        (["logs/v_0/last.ckpt", "logs/v_0/epoch=3.ckpt", "hparams.yaml"], "logs/v_0/last.ckpt"),
        (["model.pt", "best.pt", "model.pt.tmp", "train.log"], "model.pt"),
        (["train.log"], None),
    ],
)
def test_latest_checkpoint_is_newest_complete_entry(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    assert find_latest_checkpoint(str(tmp_path)) == expected


def test_latest_checkpoint_skips_truncated_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "epoch=1.ckpt", "w") as archive:
        archive.writestr("weights", "1")
    (tmp_path / "last.ckpt").write_bytes((tmp_path / "epoch=1.ckpt").read_bytes()[:40])
    assert find_latest_checkpoint(str(tmp_path)) == "epoch=1.ckpt"


def test_adapters_need_only_python_3_9():
    for path in Path(adapters.__file__).parent.glob("*.py"):
        source = path.read_text()
        ast.parse(source, feature_version=(3, 9))
        assert "from tunecli" not in source
