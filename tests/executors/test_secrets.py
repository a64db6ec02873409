"""Values that `env_vars` takes from the environment reach no file."""

import base64
import html
import json
import pprint
import re
import shlex
import textwrap
import tracemalloc
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.runner.secret_encodings import list_encodings
from tunecli.worker.protocol import Job
from tunecli.worker.redaction import Redactor

CODE = """
import os, subprocess, sys
def train(config):
    token = os.environ["TOKEN"]
    sys.stdout.reconfigure(encoding="utf-8")
    print("token:", token)
    for letter in token + "\\n":
        os.write(2, letter.encode())
    subprocess.run("echo child $TOKEN", shell=True)
    os.write(1, b"x" * 300_000 + b"\\nnot quite: hunt")
    if config["end"] == "crash":
        os.abort()
    if config["end"] == "raise":
        raise KeyError(token)
    print("unfinished", end="")
    return {"score": 1}
if __name__ == "__main__":
    train({"end": sys.argv[1]})
"""


@pytest.mark.parametrize(
    "keys",
    [
        {"run": "t.py:train"},
        {"run": "t.py:train", "reuse_actors": True},
        {"run": "t.py:train", "start_method": "spawn"},
        {"run": "t.py:train", "log_to_file": ["logs/out", "logs/err"]},
        {"command": "python t.py {end}"},
    ],
    ids=["fork", "reuse", "spawn", "two logs", "script"],
)
def test_logs_are_complete_and_redacted_for_every_exit(project, keys):
    project.write("t.py", CODE)
    config = {"end": {"grid_search": ["well", "raise", "crash"]}}
    spec = {**keys, "config": config, "env_vars": {"TOKEN": "${SOURCE}"}}
    project.write("spec.json", json.dumps(spec))
    stderr = project.run_cli("run", "spec.json", "-j1", env={"SOURCE": "hunter2"}, status=1).stderr
    assert "KeyError: '${SOURCE}'" in stderr
    for directory in project.list_trial_directories():
        names = keys.get("log_to_file", ["output.log"])
        logs = "".join((directory / name).read_text() for name in names)
        assert "token: ${SOURCE}\n" in logs
        assert "child ${SOURCE}\n" in logs
        assert logs.count("x") >= 300_000
        assert "not quite: hunt" in logs
    assert "unfinished" in (project.list_trial_directories()[0] / names[0]).read_text()
    written = [path for path in (project.path / "tune_results").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in written)


@given(st.lists(st.text("ab", min_size=2, max_size=5), min_size=1, max_size=3), st.data())
def test_redactor_output_is_independent_of_chunk_boundaries(secrets, data):
    named = dict(zip(sorted(secrets, key=len, reverse=True), "XYZ", strict=False))
    job = Job(name="", spec_dir="", log_files=("", ""), secrets=named)
    chunks = data.draw(st.lists(st.text("ab\n", max_size=6)))
    redactor = Redactor(job)
    written = [redactor.redact_chunk(chunk.encode()) for chunk in chunks]
    written.append(redactor.redact_chunk(b"", is_last=True))
    assert b"".join(written).decode() == job.redact_text("".join(chunks))


def test_redactor_memory_is_linear_in_secret_length():
    secret = "".join(map(str, range(2000)))
    job = Job(name="", spec_dir="", log_files=("", ""), secrets={secret: "KEY"})
    tracemalloc.start()
    redactor = Redactor(job)
    written = redactor.redact_chunk(secret[:-1].encode()) + redactor.redact_chunk(
        secret[-1].encode(), is_last=True
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert written == b"${KEY}" and peak < 100 * len(secret)


@pytest.mark.parametrize("value", ["hunter2\r", "hunter2\n", "a\\hunter2", '/hunter2"é'])
def test_run_redacts_escaped_values_and_traceback(project, value):
    code = """
        import json, os, sys, urllib.parse
        def train(config):
            token = os.environ["TOKEN"]
            print([token], json.dumps(token), urllib.parse.quote_plus(token))
            sys.stderr = open("own.log", "w")
            raise KeyError(token)
    """
    project.write("t.py", code)
    project.write("spec.yaml", "run: t.py:train\nenv_vars: {TOKEN: '${SOURCE}'}")
    assert (
        "hunter2" not in project.run_cli("run", "spec.yaml", env={"SOURCE": value}, status=1).stderr
    )
    [directory] = project.list_trial_directories()
    assert (directory / "output.log").read_text().count("${SOURCE}") == 3
    assert "${SOURCE}" in (directory / "own.log").read_text()
    written = [path for path in (project.path / "tune_results").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in written)


@pytest.mark.parametrize(
    "fault", ["os.mkdir('output.log')", "os.symlink('/dev/full', 'output.log')"]
)
def test_unwritable_log_fails_only_its_trial(project, fault):
    code = f"""
        import os
        def train(config):
            if config["bad"] and not os.path.exists("tried"):
                os.rename("output.log", "tried")
                {fault}
                raise ValueError
            while config["bad"]:
                print("x" * 1000)
            return 1
    """
    project.write("t.py", code)
    spec = {"run": "t.py:train", "config": {"bad": {"grid_search": [True, False]}}}
    project.write("spec.json", json.dumps(spec | {"max_failures": 1, "env_vars": {"T": "${S}"}}))
    done = project.run_cli("run", "spec.json", "-j1", env={"S": "hunter2"}, status=1)
    assert "1 TERMINATED, 1 ERROR" in done.stdout


def make_job(value):
    encodings = sorted(list_encodings(value), key=len, reverse=True)
    return Job(name="", spec_dir="", log_files=("", ""), secrets=dict.fromkeys(encodings, "KEY"))


ENCODERS = {
    "quote": quote,
    "urlencode": lambda value: urlencode({"password": value}),
    "nested URL": lambda value: quote(urlencode({"password": value})),
    "repr in a longer string": lambda value: repr(f'"{value}"'),
    "bytes": lambda value: str(value.encode()),
    "JSON in repr": lambda value: repr(json.dumps({"key": value})),
    "JSON in bytes": lambda value: str(json.dumps(value, ensure_ascii=False).encode()),
    "HTML": html.escape,
    "shell": shlex.quote,
}


@pytest.mark.parametrize("encoder", ENCODERS)
@given(st.text("/+= '\"\\&<é%\t", max_size=5))
def test_redact_text_removes_escaped_value(encoder, punctuation):
    value = f"Zq{punctuation}7Xk9"
    redacted = make_job(value).redact_text(ENCODERS[encoder](value))
    assert "${KEY}" in redacted and "Zq" not in redacted and "7Xk9" not in redacted


@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:", "a:b"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_redact_text_removes_base64_at_any_alignment(user, encode):
    value = "s3cr3t???>>>~~~v"
    redacted = make_job(value).redact_text(encode(f"{user}{value}@h".encode()).decode())
    assert "${KEY}" in redacted and len(redacted.replace("${KEY}", "")) <= 12


def test_redact_text_removes_lines_and_url_password():
    value = "-----BEGIN KEY-----\r\nMIIEvQIBADANBgkq\r\nAb3dEf9\r\n-----END KEY-----"
    for text in (textwrap.indent(value, "> "), pprint.pformat({"key": value}, width=40)):
        assert not re.search("MIIE|Ab3d", make_job(value).redact_text(text))
    job = make_job("postgresql://user:p%40ssword@host/database")
    assert job.redact_text("host: password=p@ssword") == "host: password=${KEY}"


def test_short_value_has_no_encodings():
    assert list_encodings("8080\n") == []


def assert_secret_absent(project, process, pattern):
    files = [path for path in project.path.rglob("*") if path.is_file()]
    leaking_files = [path for path in files if re.search(pattern.encode(), path.read_bytes())]
    assert leaking_files == []
    assert not re.search(pattern, process.stdout + process.stderr)


def test_run_redacts_before_truncating_or_indenting(project):
    code = """
        import os, tunecli
        def train(config):
            key = os.environ["KEY"]
            with tunecli.checkpoint_dir(1):
                pass
            tunecli.report(settings={"keys": [key]}, score=1)
            if config["case"] == "long":
                raise ValueError("x" * 980 + key)
            if config["case"] == "lines":
                raise ValueError(key)
            raise ExceptionGroup("outer", [ExceptionGroup("inner", [ValueError(key)])])
    """
    project.write("t.py", code)
    config = {"case": {"grid_search": ["long", "lines", "group"]}}
    spec = {"run": "t.py:train", "config": config, "env_vars": {"KEY": "${KEY}"}}
    project.write("spec.json", json.dumps(spec))
    arguments = ["run", "spec.json", "-v", "--junit-xml", "report.xml"]
    process = project.run_cli(*arguments, env={"KEY": "Zq!Z\nZq!Y-0123456789\nZq!X"}, status=1)
    assert "ValueError: ${KEY}" in process.stderr
    assert project.read_results()[0][0]["settings"] == {"keys": ["${KEY}"]}
    assert_secret_absent(project, process, "Zq!")


def test_script_failure_redacts_before_truncating(project):
    project.write("t.sh", 'printf "%*s%s%*s\\n" "$1" . "$KEY" "$2" . | tr " " x >&2; exit 1')
    variants = {"head": {"before": 290, "after": 1}, "tail": {"before": 1, "after": 1990}}
    spec = {"command": "sh t.sh {before} {after}", "variants": variants}
    project.write("spec.json", json.dumps(spec | {"env_vars": {"KEY": "${KEY}"}}))
    process = project.run_cli("run", "spec.json", env={"KEY": "Zq!" * 10}, status=1)
    assert process.stderr.count("${KEY}") == 2
    assert_secret_absent(project, process, "Zq!")


@pytest.mark.parametrize("reference", ["raises.py:stop", "raises_on_import.py:stop"])
def test_runner_side_error_is_redacted(project, reference):
    project.write("t.py", "def train(config): yield {'score': 1}")
    project.write("raises.py", "import os\ndef stop(*_): raise ValueError(os.environ['KEY'])")
    project.write("raises_on_import.py", "import os\nraise ValueError(os.environ['KEY'])")
    spec = {"run": "t.py:train", "stop": reference, "env_vars": {"KEY": "${KEY}"}}
    project.write("spec.json", json.dumps(spec))
    arguments = ["run", "spec.json", "--junit-xml", "report.xml"]
    process = project.run_cli(*arguments, env={"KEY": "hunter2"}, status=2)
    assert "${KEY}" in process.stderr
    assert_secret_absent(project, process, "hunter2")


@pytest.mark.parametrize("option", ["tracking_uri", "registry_uri"])
def test_mlflow_uri_with_password_is_rejected_before_it_is_stored(project, option):
    project.write("t.py", "def train(config): return 1")
    callback = {"type": "mlflow", option: "postgresql://user:hunter2@127.0.0.1/mlflow"}
    project.write("spec.json", json.dumps({"run": "t.py:train", "callbacks": [callback]}))
    assert f"MLFLOW_{option.upper()}" in project.run_cli("run", "spec.json", status=2).stderr
    assert not list(project.path.glob("tune_results/*/*"))
