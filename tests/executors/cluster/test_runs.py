"""What is sent to and from the nodes, and how the cluster's resources are shared."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster.scenario import Scenario, get_expected_history
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

CPU_NODE = {"num_cpus": 2}
GPU_NODE = {"num_cpus": 3, "num_gpus": 2, "resources": {"licence": 3}}


def run_on_cluster(cluster, project, spec="spec.yaml", **options):
    return project.run_cli("run", spec, "--ray-address", cluster.address, **options)


def test_run_sends_code_to_nodes_and_stores_no_secret(project, cluster):
    cluster.set_nodes(a=CPU_NODE)
    project.write("library/external/__init__.py", "VALUE = 3")
    project.write("src/data.txt", "4")
    project.write(
        "src/train.py",
        """
        import os, pathlib, external

        def train(config):
            pathlib.Path(f"output-{config['x']}.txt").write_text("text")
            print(os.environ["TOKEN"])
            data = pathlib.Path(__file__).with_name("data.txt").read_text()
            return {
                "product": external.VALUE * int(data),
                "sees_runner": os.path.exists(config["runner"]),
                "token_length": len(os.environ["TOKEN"]),
                "threads": os.environ["OMP_NUM_THREADS"],
            }
        """,
    )
    project.write(
        "specs/spec.yaml",
        f"""
        run: ../src/train.py:train
        config: {{x: {{grid_search: [1, 2]}}, runner: {project.path}}}
        resources_per_trial: {{cpu: 2}}
        working_dir: .
        env_vars: {{TOKEN: "${{MY_TOKEN}}"}}
        """,
    )
    env = {"MY_TOKEN": "hunter2-secret", "PYTHONPATH": str(project.path / "library")}
    process = run_on_cluster(cluster, project, "specs/spec.yaml", env=env)
    expected = {"product": 12, "sees_runner": False, "token_length": 14, "threads": "2"}
    assert [expected.items() <= rows[0].items() for rows in project.read_results()] == [True, True]
    assert (project.list_trial_directories()[0] / "output.log").read_text() == "${MY_TOKEN}\n"
    returned_directory = project.path / "tune_results/spec/working_dirs/a"
    assert sorted(path.name for path in returned_directory.iterdir()) == [
        "output-1.txt",
        "output-2.txt",
    ]
    assert not cluster.list_remaining_resources()
    stored = [path for root in (project.path, cluster.directory) for path in root.rglob("*")]
    assert not [path for path in stored if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "hunter2" not in process.stdout + process.stderr


def test_note_from_node_has_runner_path(project, cluster):
    cluster.set_nodes(a=CPU_NODE)
    project.write("spec.yaml", "{command: 'true', num_samples: 2}")
    assert f"each other's files in {project.path}\n" in run_on_cluster(cluster, project).stderr


PROGRAM = """
    import json, resource, sys, tempfile
    import tunecli as tune

    def train(config, size):
        with tempfile.TemporaryDirectory() as directory:
            with open(f"{directory}/weights", "wb") as file:
                file.truncate(size)
            tune.report({"size": size}, checkpoint=tune.Checkpoint(directory))

    peaks = []
    for size in (1, 1 << 30):
        trainable = tune.with_parameters(train, size=size)
        tune.run(trainable, name=f"size{size}", ray_address=sys.argv[1], verbose=0)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    print(json.dumps(peaks))
"""


def test_large_checkpoint_is_streamed_with_bounded_memory(project, cluster):
    cluster.set_nodes(a=CPU_NODE)
    project.write("main.py", PROGRAM)
    process = project.start("main.py", cluster.address, program=())
    output, notes = process.communicate()
    assert process.returncode == 0, notes
    small, large = json.loads(output)
    [weights] = project.path.glob(f"tune_results/size{1 << 30}/*/checkpoint_000001/weights")
    assert weights.stat().st_size == 1 << 30
    weights.unlink()
    assert large - small < 256 << 20


RAY_PROGRAM = """
    import sys
    import tunecli as tune

    tune.run(lambda config: {"score": 1}, name="run", ray_address=sys.argv[1], verbose=0)

    import ray
    from ray.job_submission import JobDetails

    ray.init(sys.argv[1])
    assert ray.get(ray.put(1)) == 1 and "pyarrow" in sys.modules and JobDetails
    assert ray._private.worker._worker_logs_enabled
    tune.run(lambda config: {"score": 1}, name="again", ray_address=sys.argv[1], verbose=0)
    assert ray.is_initialized()
"""


def test_program_can_use_ray_after_run(project, cluster):
    for library in ("pyarrow", "pydantic"):
        pytest.importorskip(library)
    cluster.set_nodes(a=CPU_NODE)
    project.write("main.py", RAY_PROGRAM)
    process = project.start("main.py", cluster.address, program=())
    notes = process.communicate()[1]
    assert process.returncode == 0, notes


OTHER_JOB = """
import ray, sys
ray.init(sys.argv[1])

@ray.remote(num_cpus=0, num_gpus=1)
class Holder:
    def get_gpu_ids(self):
        return ray.get_gpu_ids()

holder = Holder.remote()
print(*ray.get(holder.get_gpu_ids.remote()), flush=True)
sys.stdin.readline()
print(ray.available_resources().get("licence", 0), flush=True)
"""


def test_trials_share_node_with_other_job(project, cluster):
    cluster.set_nodes(a=CPU_NODE)
    resources = {"cpu": 1, "gpu": 0.5, "custom_resources": {"licence": 1}}
    run = Scenario(project, cluster, [1, 2, 3], resources_per_trial=resources)
    for trial in range(3):
        run.block_step(trial, 2)
    cluster.add_node("b", **GPU_NODE)
    other = subprocess.Popen(
        [*cluster.command_prefix, sys.executable, "-c", OTHER_JOB, cluster.address],
        env=project.env,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    other_job_gpu = other.stdout.readline().strip()
    run.start_run()
    run.wait_for_results(0, 1)
    run.wait_for_results(1, 1)
    assert len(run.read_events("Started")) == 2

    assert other.communicate("\n")[0].strip() == "1.0"
    run.wait_for_results(2, 1)
    run.unblock_steps()
    run.wait_for_success()
    [free_gpu] = {"0", "1"} - {other_job_gpu}
    assert [rows[0]["gpus"] for rows in project.read_results()] == [
        free_gpu,
        free_gpu,
        other_job_gpu,
    ]
    assert run.read_histories() == [
        get_expected_history(1),
        get_expected_history(2),
        get_expected_history(3),
    ]
    assert {event["node"] for event in run.read_events("Started")} == {"b"}


@pytest.fixture
def bucket(project, cluster):
    """Lists the keys of s3://bucket, on a real server on the cluster's loopback."""
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    url = "http://127.0.0.1:5000"
    project.env |= {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"}
    project.env |= {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
    server = project.start(
        "-H", "127.0.0.1", program=("-m", "moto.server"), stderr=subprocess.DEVNULL
    )

    def send_request(method):
        expression = f"urlopen(Request('{url}/bucket', method='{method}'))"
        code = f"from urllib.request import Request, urlopen; print({expression}.read())"
        return project.start(program=("-c", code)).communicate()[0]

    wait_until(lambda: send_request("PUT"))
    yield lambda: re.findall("<Key>(.*?)</Key>", send_request("GET"))
    server.kill()
    server.communicate()


def make_durable_scenario(project, cluster, **env_vars):
    names = [name for name in project.env if name.startswith("AWS_")]
    return Scenario(
        project,
        cluster,
        [1],
        run="walk.py:DurableWalk",
        upload_dir="s3://bucket/runs",
        sync_to_driver=False,
        keep_checkpoints_num=1,
        env_vars={name: f"${{{name}}}" for name in names} | env_vars,
    )


def test_nodes_upload_and_download_durable_checkpoints(project, cluster, bucket):
    cluster.set_nodes(a=CPU_NODE, b=GPU_NODE)
    run = make_durable_scenario(project, cluster)
    run.block_step(0, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    assert [path.name for path in run.directory.glob("0*/checkpoint_*/*")] == [".tune_metadata"]
    run.kill_node_and_finish(0)
    assert run.get_restored_result_counts() == [2]
    assert run.read_histories() == [get_expected_history(1)]
    stored = [key.split("/")[3] for key in bucket() if key.endswith("/position")]
    assert stored == ["checkpoint_000006"]
    [best] = project.run_cli_json("analyze")["best"]["checkpoints"]
    assert best["path"].startswith("s3://bucket/runs/spec/") and best["iteration"] == 6

    shutil.rmtree(run.directory.parent)
    run.start_run("resume", "s3://bucket/runs/spec", "--set", "stop.training_iteration=8")
    run.wait_for_success()
    assert run.get_restored_result_counts() == [2, 6]
    assert run.read_histories() == [get_expected_history(1, 8)]


def test_node_that_cannot_upload_sends_checkpoints_to_runner(project, cluster, bucket):
    cluster.set_nodes(**(cluster.nodes or {"a": CPU_NODE}))
    run = make_durable_scenario(project, cluster, AWS_ENDPOINT_URL="http://127.0.0.1:9")
    run.start_run()
    assert "a node cannot upload" in run.wait_for_success()
    assert [path.read_text() for path in run.directory.glob("0*/checkpoint_*/position")] == ["21"]
    assert any(key.endswith("checkpoint_000006/position") for key in bucket())


def test_head_loss_stops_run_resumably(project, cluster):
    """It destroys the module's cluster, so it must be the last test."""
    cluster.set_nodes(**(cluster.nodes or {"a": CPU_NODE}))
    run = Scenario(project, cluster, [1])
    run.block_step(0, 4)
    run.start_run()
    run.wait_for_results(0, 3)
    cluster.set_nodes()
    cluster.kill_node("head")
    notes = run.process.communicate()[1]
    assert run.process.returncode == 3, notes
    assert "is gone" in notes and "tunecli resume" in notes and "Traceback" not in notes
    run.unblock_steps()
    project.run_cli("resume")
    assert run.read_histories() == [get_expected_history(1)]
