"""A printed metric is the number that a person reads, or the trial fails."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.errors import TuneError
from tunecli.worker.metric_validation import MetricValidator
from tunecli.worker.scripts.output import OutputParser

DIGITS = r"loss (?P<loss>[\d.]+)"
NON_SPACE = r"loss (?P<loss>\S+)"
PATTERNS = [
    DIGITS,
    NON_SPACE,
    r"loss\s+(?P<loss>\d+\.\d+)",
    r"loss (?P<loss>[-+0-9.eE]+)",
    r"epoch (?P<epoch>\d+) loss (?P<loss>[\d.]+),? acc",
    r"loss (?P<loss>.+?),? acc",
]


def read_results(output, *patterns, key="loss"):
    """Return the validated results, and raise the error that the end of the trial would."""
    validator = MetricValidator([key])
    results = []
    for result in OutputParser(patterns, print, validator).parse_chunk(f"{output}\n".encode()):
        validator.validate_result(result)
        results.append(result)
    error = validator.get_pending_error()
    if error:
        raise TuneError(error)
    return results


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9e-05", 9e-05),
        ("-1.5E+3", -1500),
        ("\u22120.5", -0.5),
        ("1.0D-03", 0.001),
        ("1,020", 1020),
        ("-1,234,567.5", -1234567.5),
        ("1_020", 1020),
        ("95.2%", 95.2),
        ("0.5,", 0.5),
        ("'0.3'", 0.3),
        ("[0.3]", 0.3),
        ("-inf", -math.inf),
        ("tensor(0.3, device='cuda:0', grad_fn=<NllLossBackward0>)", 0.3),
        ("tensor([9.0000e-05])", 9e-05),
        ("np.float64(0.3)", 0.3),
        ("Array(0.3, dtype=float32)", 0.3),
        ("tf.Tensor(0.3, shape=(), dtype=float32)", 0.3),
        ("<tf.Tensor: shape=(), dtype=float32, numpy=0.3>", 0.3),
    ],
)
def test_parser_parses_complete_number(pattern, text, expected):
    [result] = read_results(f"epoch 3 loss {text} acc 7", pattern)
    assert result["loss"] == expected


@given(st.floats(), st.sampled_from(["", "g", ".3e", ",.2f", ".4f"]), st.sampled_from(PATTERNS))
def test_parser_round_trips_formatted_floats(value, specifier, pattern):
    text = format(value, specifier)
    [result] = read_results(f"epoch 3 loss {text}, acc 7", pattern)
    assert result["loss"] == pytest.approx(float(text.replace(",", "")), 1e-15, 0, nan_ok=True)


@pytest.mark.parametrize(
    ("pattern", "output", "expected"),
    [
        (r"loss.*(?P<loss>[\d.]+)", "loss was -2.5e-07", [{"loss": -2.5e-07}]),
        (r"(?P<step>\d+),(?P<loss>\d+)", "3,512", [{"step": 3, "loss": 512}]),
        (r"^(?P<loss>\d+),\d+", "3,512", [{"loss": 3}]),
        (r"loss-(?P<loss>[\d.]+)", "loss-0.5.ckpt", [{"loss": 0.5}]),
        (r"(?P<epoch>\d+)/\d+ - " + DIGITS, "1/9 - loss 0.5...", [{"epoch": 1, "loss": 0.5}]),
        (r"loss.*(?P<loss>\d+\.\d+)", "loss for epoch 3", []),
        (r"loss (?P<loss>[\d.]+)M", "loss 512M", [{"loss": 512}]),
        (r"(?x) loss \s (?P<loss>[\d.]+)", "loss -0.5", [{"loss": -0.5}]),
        (r"(?<=loss (?P<loss>\d)) ", "loss 5 end", [{"loss": 5}]),
        (DIGITS, "loss 990\nloss 1.1k", [{"loss": 990}, {"loss": 1100}]),
        (DIGITS, "loss 12ms\nloss 9ms", [{"loss": 12}, {"loss": 9}]),
        (DIGITS, "Computing loss ...\nloss info\nloss N/A\nloss 0.5,0.7", [{"loss": 0.5}]),
        (DIGITS, "loss inf val_loss 0.5", [{"loss": math.inf}]),
        (NON_SPACE, "loss function\nloss 0.5", [{"loss": "function"}, {"loss": 0.5}]),
        (NON_SPACE, "loss None\nloss 0.5", [{"loss": None}, {"loss": 0.5}]),
        (DIGITS, '{"loss": "0.3"}\n{"other": 1}', [{"loss": 0.3}, {"other": 1}]),
        (
            DIGITS,
            '{"loss": -inf, "a": .5, "b": ": .5,"}',
            [{"loss": -math.inf, "a": 0.5, "b": ": .5,"}],
        ),
    ],
)
def test_parser_separates_number_from_context(pattern, output, expected):
    assert read_results(output, pattern) == expected


@pytest.mark.parametrize("pattern", [DIGITS, NON_SPACE])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,953", "decimal mark"),
        ("1,02", "decimal mark"),
        ("1.020,5", "decimal mark"),
        ("1.2G", "unit"),
        ("12:30", "more than one"),
        ("tensor([0.3, 0.4])", "more than one"),
        ("[1,020]", "list"),
        ("1.2.3", "not a number"),
        ("None", "not a number"),
        ("N/A", "not a number"),
    ],
)
def test_validator_rejects_value_with_line_and_cause(pattern, text, cause):
    with pytest.raises(TuneError, match=cause) as raised:
        read_results(f"loss 0.5\nepoch 2 loss {text} end", pattern)
    assert f"epoch 2 loss {text} end" in str(raised.value)


@pytest.mark.parametrize(
    "output",
    [
        "loss 900ms\nloss 1.2s",
        '{"loss": 1}\n{"loss": null}\n{"other": 1}',
        '{"loss": 1}\n{"loss": oops}',
        '{"loss": 1}\n{"loss": {"a": 1}}',
        '{"loss": "mse"}',
    ],
)
def test_validator_rejects_last_value_that_is_not_comparable(output):
    with pytest.raises(TuneError, match="'loss'"):
        read_results(output, DIGITS)


def test_validator_converts_nested_metric():
    assert read_results('{"a": {"b": ["1,020"]}}', key="a.b") == [{"a": {"b": 1020}}]


def test_validator_redacts_before_truncating():
    secret = "s3cret" * 100
    validator = MetricValidator(["loss"], redact=lambda text: text.replace(secret, "${KEY}"))
    validator.record_source_line({"loss": secret}, f"loss {secret}")
    validator.validate_result({"loss": secret})
    assert "s3cret" not in validator.get_pending_error()


def test_run_fails_script_trials_whose_last_value_is_unreadable(project):
    project.write("t.py", 'import sys; print("loss 0.1"); print("last loss", sys.argv[1])')
    spec = rf"""
        command: python t.py {{text}}
        metrics_from: '{DIGITS}'
        config: {{text: {{grid_search: ["9e-05", "0,05", "None"]}}}}
        metric: loss
        mode: min
    """
    project.write("spec.yaml", spec)
    project.run_cli("run", "spec.yaml", status=1)
    trials = project.run_cli_json("analyze")["trials"]
    assert [trial["value"] for trial in trials] == [9e-05, None, None]
    assert "last loss 0,05" in trials[1]["reason"]
    assert "last loss None" in trials[2]["reason"]


def test_run_fails_function_trials_whose_last_value_is_unreadable(project):
    code = """
        import contextlib, tunecli
        def train(config):
            tunecli.report({"loss": 0.1})
            tunecli.report({"loss": None})
            with contextlib.suppress(Exception):
                tunecli.report({"loss": config["value"]})
            return {"test_loss": 1}
    """
    project.write("t.py", code)
    spec = """
        run: t.py:train
        config: {value: {grid_search: ["0.3", [0.4], diverged, [1, 2], null]}}
        metric: loss
        mode: min
    """
    project.write("spec.yaml", spec)
    project.run_cli("run", "spec.yaml", status=1)
    trials = project.run_cli_json("analyze")["trials"]
    assert [trial["value"] for trial in trials] == [0.3, 0.4, None, None, None]
    assert "'diverged'" in trials[2]["reason"]


def test_run_exits_1_when_no_trial_has_metric(project):
    project.write("t.py", "def train(config): return {'val_loss': 1}")
    project.write("spec.yaml", "{run: 't.py:train', metric: loss, mode: min}")
    options = ("--format", "json", "--junit-xml", "report.xml")
    assert "number for loss" in project.run_cli("run", "spec.yaml", *options, status=1).stderr
    assert 'failures="1"' in (project.path / "report.xml").read_text()


@pytest.mark.parametrize(
    "output",
    [
        "loss 0.5\nloss diverged",
        "epoch 9 loss 5e-1\nepoch 10  loss OVERFLOW\nbye",
        "loss 0.5 acc 0.1\nloss skipped acc 0.2",
    ],
)
def test_parser_rejects_word_in_result_line_format(output):
    with pytest.raises(TuneError, match=r"'(diverged|OVERFLOW|skipped)' of metric 'loss'"):
        read_results(output, DIGITS)


@pytest.mark.parametrize(
    "output",
    [
        "loss diverged\nloss 0.5",
        "loss 0.9\nloss diverged\nloss 0.5",
        "loss 0.5\nloss converged",
        "loss 0.5\nupload of loss failed",
        "loss 0.5\nloss plot failed",
    ],
)
def test_parser_ignores_unrelated_or_superseded_word(output):
    assert read_results(output, DIGITS)[-1] == {"loss": 0.5}
