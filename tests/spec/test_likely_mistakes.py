"""Specs that are valid, but probably contain a mistake."""

import pytest

from tunecli.spec.loader import load_experiments


def get_notes(tmp_path, text):
    (tmp_path / "spec.yaml").write_text(f"run: t.py:train\n{text}")
    [experiment] = load_experiments([tmp_path / "spec.yaml"])
    return experiment.notes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("config: {pass_criteria: {acc: 1}}", "pass_criteria is under config"),
        ("config: {num_samples: 5}", "num_samples is under config"),
        ("config: {lr: {grid_search: 0.1, 0.2}}", "grid_search needs its values in [brackets]"),
        ("config: {lr: {grid_search: [1], q: 2}}", "grid_search must be the only key"),
        ("config: {lr: {uniform: [0, 1], q: 2}}", "uniform must be the only key"),
        ("config:\n  lr: tune.loguniform(1e-4, 1e-1)", "Write {loguniform: [...]}"),
        ("config:\n  net:\n    - choice([1, 2])", "Write {choice: [...]}"),
        ("config:\n  betas: (0.9, 0.999)", "'(0.9, 0.999)' is a string"),
        ("config:\n  lr: 1e-4,", "'1e-4,' is a string"),
        ("config: {lr: {grid_search: [1e-3 1e-4]}}", "'1e-3 1e-4' is a string"),
        ("config: {n: {grid_search: [500, 1,000]}}", "000 was read as the number 0"),
        ("config: {lr: {sample_from: 'lambda _: 1'}}", "config.lr is passed unchanged"),
        ("config: {lr: 1}\nvariants: {a: {config: {lr: 2}}}", "holds config keys only"),
        ("variants: {a: {stop: {training_iteration: 2}}}", "holds config keys only"),
        ("config: {net: {depth: 1}}\nvariants: {a: {net.dpeth: 2}}", "Did you mean 'depth'?"),
        ("stop: {acc: {above: 0.1, below: 0.5}}", "stop.acc is not a range"),
        ("env_vars: {A: $TOKEN}", "A keeps its $"),
        ("env_vars: {A: '${TOKEN:-x}'}", "A keeps its $"),
        ("local_dir: $SCRATCH/runs", "local_dir does not expand"),
    ],
)
def test_load_warns_of_likely_mistake(tmp_path, text, expected):
    [note] = get_notes(tmp_path, text)
    assert expected in note


@pytest.mark.parametrize(
    "text",
    [
        "config: {scheduler: cosine, seed: 1, metric: f1, loss: 'mean(x)'}",
        "num_samples: 2\nconfig: {num_samples: 1000}",
        "config: {version: 1.2.3, betas: '(0.9, 0.999)', tokens: [(, ), f(x), 'a(', 'b)']}",
        "config: {lr: 1}\nvariants: {a: {lr: 2, momentum: 0.9}}",
        "stop: {acc: {above: 0.9, below: 0.1}}\npass_criteria: {acc: {above: 0.1, below: 0.5}}",
        "config: {init: {uniform: true, gain: 2}}",
        "config: {lr: {literal: 'uniform(0, 1)'}}",
        "env_vars: {A: '${HOME}/x', B: 'costs 5$'}",
    ],
)
def test_load_accepts_plausible_value_without_note(tmp_path, text):
    assert not get_notes(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("config: {h: {grid_search: [(64, 64), (128,)]}}", "2:28: YAML ends the value '(64' at"),
        ("config: {betas: (0.9, 0.999)}", "ends the value '(0.9' at the comma"),
        ("config: {n: {eval: random.randint(1, 4)}}", "ends the value 'random.randint(1' at"),
        ("config: {n: {eval: random.choice([1, 4])}}", "contains brackets"),
        ("config: {h: [1]}\nvariants:\n  a:\n    h[0]: 2", "written h.0"),
        ("tune_config: {num_samples: 3}", "directly in the experiment"),
        ("stop: {evaluation: {reward: 1}}", "A nested result is written 'evaluation/reward'"),
    ],
)
def test_load_rejects_certain_mistake(get_spec_error, text, expected):
    assert expected in get_spec_error(f"run: t.py:train\n{text}")


def test_set_rejects_bracket_index(load_spec, get_spec_error):
    spec = "{run: f, config: {h: [1], 'g[0]': 1, g: 0}}"
    assert "written h.0, not 'h[0]'" in get_spec_error(spec, "config.h[0]=2")
    assert load_spec(spec, "config.g[0]=2").spec["config"] == {"h": [1], "g[0]": 2, "g": 0}
