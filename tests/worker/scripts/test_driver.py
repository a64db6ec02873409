import json
import shutil

import pytest

from tests.support.project import REPOSITORY_ROOT

EXAMPLE = REPOSITORY_ROOT / "experiments/script/spec.yaml"


def test_shell_script_receives_arguments_and_environment(project, run_script):
    script = r"""
        #!/bin/sh
        printf '%s\n' "$@" > "$TUNE_TRIAL_DIR/argv"
        cp "$TUNE_CONFIG_FILE" "$TUNE_CHECKPOINT_DIR/copy"
        echo warning > /dev/stderr
        printf '{"seed": %s, "cwd": "%s", "gpu": "%s"}' $TUNE_SEED "$PWD" $CUDA_VISIBLE_DEVICES
    """
    project.write("code/train.sh", script).chmod(0o755)
    config = {"name": "a b; $(touch oops) 'q' {seed}", "net": {"depth": 2}}
    spec = {"command": "./train.sh {name} {net.depth} {seed}", "config": config}
    project.write("code/spec.yaml", json.dumps(spec | {"resources_per_trial": {"gpu": 1}}))
    process = project.run_cli("run", "code/spec.yaml", env={"CUDA_VISIBLE_DEVICES": "5"})
    [trial], [[row]] = project.list_trial_directories(), project.read_results()
    assert (trial / "argv").read_text().splitlines() == [config["name"], "2", str(row["seed"])]
    assert json.loads((trial / "checkpoint/copy").read_text()) == config
    assert (row["cwd"], row["gpu"]) == (str(project.path / "code"), "5")
    assert "warning" in (trial / "output.log").read_text()
    assert "neither {trial_dir} nor {checkpoint_dir}" in process.stderr


def test_stop_rule_limits_results_and_terminates_script(project, run_script, read_column):
    project.write("t.sh", "sleep 600 &\nwhile :; do echo '{\"x\": 1}'; done")
    process = run_script("sh t.sh {trial_dir}", stop={"training_iteration": 5})
    assert read_column("training_iteration") == [1, 2, 3, 4, 5]
    assert "neither" not in process.stderr
    assert not project.list_processes()


def test_script_saves_model_after_last_epoch(project, run_script):
    wait = 'until grep -q Decided "$1/../journal.jsonl"; do :; done'
    project.write("t.sh", f"echo '{{\"x\": 1}}'\n{wait}\nsleep 0.2\necho weights > $1/model")
    run_script("sh t.sh {trial_dir}", stop={"training_iteration": 1})
    assert (project.list_trial_directories()[0] / "model").read_text() == "weights\n"


@pytest.mark.skipif(not shutil.which("perl"), reason="needs perl")
def test_buffering_program_reports_results_immediately(run_script, read_column):
    command = ["perl", "-e", r'print "loss=$_\n" for 3, 2, 1; sleep 600']
    run_script(command, metrics_from=r"^loss=(?P<loss>\d)$", stop={"loss": {"below": 2}})
    assert read_column("loss") == [3, 2]


@pytest.mark.slow
def test_script_ignoring_sigterm_is_killed_without_failing(project, run_script, read_column):
    project.write("t.sh", "trap '' TERM\necho '{\"x\": 1}'\necho '{\"x\": 2}'\nsleep 600")
    run_script("sh t.sh", stop={"x": 1})
    assert read_column("x") == [1]


def test_failure_includes_last_output(project, run_script, read_column):
    project.write("t.py", "print('{\"x\": 1}')\nprint('step\\n' * 99)\nraise ValueError('boom')")
    process = run_script("python t.py", status=1)
    assert "exited with status 1: ValueError: boom" in process.stderr
    error = (project.list_trial_directories()[0] / "error.txt").read_text()
    assert error.rstrip().endswith("ValueError: boom")
    assert "tunecli" not in error.replace(str(project.path), "")
    assert read_column("x") == [1]


@pytest.mark.parametrize(
    ("script", "spec", "message"),
    [
        ("echo loss 1", {"metric": "loss", "mode": "min"}, "ended without a result"),
        ("kill -SEGV $$", {}, "killed by SIGSEGV"),
        ('echo \'{"training_iteration": "x"}\'; sleep 600', {}, "must be a finite number"),
        ("sleep 600", {"trial_timeout_s": 0.2}, "timed out"),
        ("trap 'exit 0' HUP; kill -HUP 0; sleep 600", {}, "SIGHUP"),
    ],
)
def test_failure_reason_names_cause(run_script, script, spec, message):
    assert message in run_script(["sh", "-c", script], status=1, **spec).stderr


def test_syntax_error_has_standard_traceback(project, run_script):
    project.write("t.py", "def f(:")
    run_script("python t.py", status=1)
    log = (project.list_trial_directories()[0] / "output.log").read_text()
    assert log.startswith(f'  File "{project.path}/t.py", line 1')


def test_spawn_error_mentions_crlf(project, run_script):
    project.write("t.sh", "#!/bin/sh\r\ntrue\r\n").chmod(0o755)
    assert "CRLF" in run_script("./t.sh", status=1).stderr


def test_run_rejects_invalid_command_before_writing(project):
    project.write("train.py", "")
    cases = {
        "no program named 'no-such'": {"command": "no-such"},
        "put its interpreter before it": {"command": "train.py"},
        "Did you mean 'train.py'": {"command": "python trian.py"},
        "no script": {"command": "sh train.sh"},
        "no module 'train.x'": {"command": "python -m train.x"},
        "{lr} is not in the config": {"command": "true", "resume_args": "{lr}"},
        "applies only to {args}": {"command": "true", "bool_args": "flag"},
        "bool_args to flag": {
            "command": "true {args}",
            "config": {"x": {"grid_search": [1, True]}},
        },
    }
    project.write("spec.yaml", json.dumps({f"case{n}": s for n, s in enumerate(cases.values())}))
    errors = project.run_cli("run", "spec.yaml", status=2).stderr
    assert [message for message in cases if message not in errors] == []
    assert not (project.path / "tune_results").exists()


def test_run_rejects_keys_that_do_not_apply_to_command(project):
    keys = {"checkpoint_freq": 1, "checkpoint_at_end": True, "reuse_actors": True, "restore": "."}
    keys |= {"keep_checkpoints_num": 1, "export_formats": ["model"], "checkpoint_score_attr": "x"}
    specs = {f"case{n}": {"command": "true", k: v} for n, (k, v) in enumerate(keys.items())}
    project.write("spec.yaml", json.dumps(specs))
    errors = project.run_cli("run", "spec.yaml", status=2).stderr
    rejections = [line for line in errors.splitlines() if " appl" in line]
    assert [key for key in keys if not any(key in line for line in rejections)] == []


def test_run_warns_of_unused_searched_key(run_script):
    config = {"lr": {"grid_search": [1]}, "net": {"depth": {"grid_search": [1]}}}
    assert "does not pass lr, which" in run_script("true {net}", config=config).stderr


def test_log_receives_large_binary_output_unchanged(project, run_script, read_column):
    noise = bytes(range(256)) * 4096 * 20
    (project.path / "noise").write_bytes(noise)
    run_script(["sh", "-c", "cat noise; echo; echo '{\"x\": 1}'; echo e >&2"], log_to_file=True)
    [trial] = project.list_trial_directories()
    assert (trial / "stdout").read_bytes() == noise + b'\n{"x": 1}\n'
    assert (trial / "stderr").read_bytes() == b"e\n"
    assert read_column("x") == [1]


def test_resume_warns_of_edited_script(project, run_script):
    project.write("t.sh", "exit 1")
    run_script("sh t.sh", status=1)
    project.write("t.sh", "exit 0")
    assert "source has changed" in project.run_cli("resume", "--retry-errored").stderr


@pytest.mark.slow
def test_script_example_reaches_target_accuracy(project):
    [experiment] = project.run_cli_json("run", EXAMPLE)["experiments"]
    assert experiment["best"]["value"] > 0.9
    assert min(map(len, project.read_results("script"))) < 27
