import json

import pytest

#: Its model is the list of the `x` values of its epochs. A save has two files.
TRAIN = """
    import json, pathlib, sys, time
    directory, x, order = pathlib.Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
    (directory / "settings.json").write_text("{}")
    model = []
    if len(sys.argv) > 4:
        model = json.loads((directory / "model").read_text())
        assert (directory / "optimizer").read_text() == str(len(model))

    def save_files(*names):
        contents = {"model": json.dumps(model), "optimizer": str(len(model))}
        for name in names:
            (directory / name).write_text(contents[name])

    names = ["model", "optimizer"]
    early_count = {"save-first": 2, "mixed": 1, "print-first": 0}[order]
    while len(model) < 30:
        time.sleep(0.05)  # The training time, against which a save's time is compared.
        model.append(x)
        save_files(*names[:early_count])
        print(json.dumps({"score": sum(model), "length": len(model)}))
        save_files(*names[early_count:])
"""
ORDERS = ["print-first", "save-first", "mixed"]
MAXIMIZE = {"metric": "score", "mode": "max"}


def read_model(directory):
    model = json.loads((directory / "model").read_text())
    assert (directory / "optimizer").read_text() == str(len(model))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_script_is_paused_and_promoted_at_complete_checkpoint(project, run_script, order):
    project.write("t.py", TRAIN)
    run_script(
        f"python t.py {{checkpoint_dir}} {{x}} {order}",
        resume_args="--resume",
        config={"x": {"grid_search": [4, 3, 2, 1]}},
        scheduler={"type": "asha", "promotion": True, "max_t": 4, "reduction_factor": 2},
        max_concurrent_trials=1,
        **MAXIMIZE,
    )
    trials = project.read_results()
    assert (len(trials[0]), len(trials[-1])) == (4, 1)
    assert len({row["pid"] for row in trials[0]}) > 1
    for directory, rows in zip(project.list_trial_directories(), trials, strict=True):
        assert [row["length"] for row in rows] == list(range(1, len(rows) + 1))
        assert len(read_model(directory / "checkpoint")) == len(rows)
        [checkpoint] = directory.glob("checkpoint_*")
        assert len(read_model(checkpoint)) == len(rows)
        assert not list(directory.glob(".partial*"))


def test_pbt_copies_script_checkpoint(project, run_script):
    project.write("t.py", TRAIN)
    scheduler = {"type": "pbt", "perturbation_interval": 2, "time_attr": "training_iteration"}
    scheduler |= {"synch": True, "quantile_fraction": 0.5, "hyperparam_mutations": {"x": [1, 10]}}
    run_script(
        "python t.py {checkpoint_dir} {x} print-first",
        resume_args="--resume",
        config={"x": {"grid_search": [1, 10]}},
        scheduler=scheduler,
        stop={"training_iteration": 4},
        **MAXIMIZE,
    )
    assert read_model(project.list_trial_directories()[0] / "checkpoint")[:2] == [10, 10]
    assert [row["length"] for row in project.read_results()[0]] == [1, 2, 3, 4]


@pytest.mark.parametrize("order", ORDERS)
def test_script_keeps_no_weights_from_beyond_stop_rule(project, run_script, order):
    project.write("t.py", TRAIN)
    run_script(f"python t.py {{checkpoint_dir}} 1 {order}", stop={"training_iteration": 3})
    [directory] = project.list_trial_directories()
    assert read_model(directory / "checkpoint") == [1, 1, 1]
    assert not [*directory.glob(".partial*"), *directory.glob("checkpoint_*")]


def test_script_checkpoints_get_scores_and_retention(project, run_script):
    script = """
        import json, pathlib, sys
        for epoch, score in enumerate([1, 5, 2, 3], 1):
            print(json.dumps({"score": score}))
            pathlib.Path(sys.argv[1], f"epoch_{epoch}.pt").write_text(str(score))
    """
    project.write("t.py", script)
    spec = {"resume_args": "{latest_checkpoint}", "keep_checkpoints_num": 1}
    run_script("python t.py {checkpoint_dir}", **spec, **MAXIMIZE)
    [directory] = project.list_trial_directories()
    assert sorted(str(path.relative_to(directory)) for path in directory.glob("*/*.pt")) == [
        "checkpoint/epoch_4.pt",
        "checkpoint_000002/epoch_2.pt",
        "checkpoint_000004/epoch_4.pt",
    ]


def test_keep_checkpoints_of_best_frees_script_files(project, run_script):
    project.write("t.py", TRAIN)
    spec = {"config": {"x": {"grid_search": [1, 2]}}, "stop": {"training_iteration": 2}}
    spec |= {"resume_args": "--resume", "keep_checkpoints_of_best": 1}
    run_script("python t.py {checkpoint_dir} {x} save-first", **spec, **MAXIMIZE)
    [model] = project.path.glob("tune_results/**/model")
    assert read_model(model.parent) == [2, 2]


def test_crashed_script_restarts_from_complete_checkpoint(project, run_script, read_column):
    crash = """
        if len(model) == 3 and len(sys.argv) == 4:
            (directory / "model").write_text("[1.0, ")
            sys.exit(1)
"""
    project.write("t.py", TRAIN.replace("< 30", "< 4") + crash)
    spec = {"resume_args": "--resume", "keep_checkpoints_num": 2, "max_failures": 1}
    run_script("python t.py {checkpoint_dir} 1 print-first", **spec, **MAXIMIZE)
    assert read_column("length") == read_column("training_iteration") == [1, 2, 3, 4]


@pytest.mark.slow
def test_shell_script_is_paused_at_complete_checkpoint(project, run_script):
    script = r"""
        epoch=$(cat "$1/model" 2>/dev/null || echo 0)
        while :; do
            sleep 0.6
            epoch=$((epoch + 1))
            echo "{\"score\": $2, \"epoch\": $epoch}"
            echo $epoch > "$1/model"; sleep 0.1; echo $epoch > "$1/optimizer"
        done
    """
    project.write("t.sh", script)
    run_script(
        "sh t.sh {checkpoint_dir} {x}",
        resume_args="--resume",
        config={"x": {"grid_search": [1, 2]}},
        scheduler={"type": "asha", "promotion": True, "max_t": 2, "reduction_factor": 2},
        **MAXIMIZE,
    )
    trials = project.read_results()
    assert len(trials[0]) < len(trials[1]) == 2
    for directory, rows in zip(project.list_trial_directories(), trials, strict=True):
        assert [row["epoch"] for row in rows] == list(range(1, len(rows) + 1))
        for name in ("model", "optimizer"):
            assert int((directory / "checkpoint" / name).read_text()) == len(rows)


@pytest.mark.slow
def test_shell_script_keeps_no_weights_from_beyond_stop_rule(project, run_script):
    script = r"""
        for epoch in 1 2 3 4 5; do
            sleep 0.6
            echo "{\"epoch\": $epoch}"
            echo $epoch > "$1/model"
        done
    """
    project.write("t.sh", script)
    run_script("sh t.sh {checkpoint_dir}", stop={"epoch": 2})
    assert (project.list_trial_directories()[0] / "checkpoint/model").read_text() == "2\n"
