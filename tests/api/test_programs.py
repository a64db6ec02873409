"""The API in separate programs, and the CLI on the directories that those programs write."""

import re
import signal

import pytest

from tests.support.processes import wait_until
from tests.support.project import REPOSITORY_ROOT

BLOCKING_PROGRAM = """
    import os, threading
    import tunecli as tune
    from tunecli import registry

    print("started", flush=True)
    PROJECT_DIRECTORY, OFFSET = os.getcwd(), 10

    def train(config):
        if config["x"] == 2 and not os.path.exists(f"{PROJECT_DIRECTORY}/go"):
            open(f"{PROJECT_DIRECTORY}/waiting", "w").close()
            threading.Event().wait()
        import helper
        return {"score": helper.twice(registry.environments[config["env"]](config["x"]))}

    tune.register_trainable("mine", train)
    tune.register_env("shifted", lambda x: x + OFFSET)
    analysis = tune.run(
        "mine", name="spec", env="shifted", config={"x": tune.grid_search([1, 2])},
        metric="score", mode="max", jobs=1, grace_period=0,
    )
    print("best so far", analysis.best_result["score"])
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_cli_resumes_program_without_main_guard(project, program, signal_number):
    project.write("helper.py", "twice = lambda x: 2 * x")
    process = program(BLOCKING_PROGRAM)
    wait_until(lambda: (project.path / "waiting").exists() or process.poll() is not None)
    process.send_signal(signal_number)
    output = process.communicate()[0]
    assert output.count("started") == 1
    if signal_number == signal.SIGINT:
        assert (process.returncode, "best so far 22" in output) == (0, True)
    else:
        assert (process.returncode, "best so far" in output) == (-signal_number, False)
    project.write("go", "")
    (project.path / "main.py").unlink()
    assert project.run_cli_json("resume")["experiments"][0]["best"]["value"] == 24


def test_run_at_import_works_except_inside_trial(project, program):
    project.write("sweep.py", "import tunecli\ndef f(config): return 4\ntunecli.run(f, mode='max')")
    output = program("import sweep").communicate()[0]
    assert "_metric = 4" in output
    output = program("import tunecli\ntunecli.run('sweep.py:f')").communicate()[0]
    assert 'if __name__ == "__main__"' in output


@pytest.mark.slow
def test_table_updates_one_display_in_jupyter_kernel(project, tmp_path):
    from jupyter_client import KernelManager

    source = """
import os, time, tunecli as tune
GO = os.path.abspath("go")
def train(config):
    yield {"score": 1}
    while not os.path.exists(GO):
        time.sleep(0.01)
    yield {"score": 2}
analysis = tune.run(train, config={"tag": tune.grid_search(["<b>"])}, metric="score", mode="max")
print("best", analysis.best_result["score"])
"""
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=project.path, env=project.env | {"IPYTHONDIR": str(tmp_path)})
    client, messages = manager.client(), []

    def collect_message(message):
        messages.append((message["msg_type"], message["content"]))
        if "RUNNING" in str(message["content"].get("data")):
            project.write("go", "")

    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(source, output_hook=collect_message, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    displays = [(kind, content) for kind, content in messages if kind.endswith("display_data")]
    assert [kind for kind, _ in displays].count("display_data") == 1
    assert len({content["transient"]["display_id"] for _, content in displays}) == 1
    html = displays[-1][1]["data"]["text/html"]
    assert "TERMINATED" in html and "RUNNING" not in html and "&lt;b&gt;" in html
    assert "best 2" in "".join(content.get("text", "") for _, content in messages)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["python-api.md", "callbacks.md"])
def test_documented_programs_run_without_notes(program, page):
    text = (REPOSITORY_ROOT / "docs" / page).read_text()
    programs = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert programs
    for code in programs:
        process = program(code)
        output = process.communicate()[0]
        assert process.returncode == 0 and "note:" not in output.replace("note: extending", ""), (
            output
        )
