import json
import select
import socket

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    """A listening socket that takes the place of W&B's server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def read_offline_losses(directory):
    """Return the logged losses of each offline run, by its config's `x`."""
    from wandb.proto.wandb_internal_pb2 import Record

    losses = {}
    for path in directory.glob("wandb/offline-run-*/*.wandb"):
        data = path.read_bytes()
        offset = 7  # The file's header. Each record has a checksum, a length and a type.
        while offset < len(data):
            end = offset + 7 + int.from_bytes(data[offset + 4 : offset + 6], "little")
            record = Record.FromString(data[offset + 7 : end])
            offset = end
            for item in record.run.config.update:
                if item.key == "x":
                    run_losses = losses.setdefault(json.loads(item.value_json), [])
            for item in record.history.item:
                if "loss" in (item.key, *item.nested_key):
                    run_losses.append(json.loads(item.value_json))
    return losses


def test_wandb_callback_logs_each_result_once(project, server):
    project.write("train.py", "def train(c): yield from ({'loss': c['x'] / n} for n in (1, 2))")
    project.write("spec.yaml", "{run: 'train.py:train', config: {x: {grid_search: [2]}}}")
    environment = {
        "HOME": str(project.path),
        "WANDB_API_KEY": "",
        "WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}",
    }
    output = project.run_cli("run", "spec.yaml", "--set", "callbacks=[wandb]", env=environment)
    assert "WANDB_API_KEY" in output.stderr

    resume = ("resume", "tune_results/spec", "--set", "callbacks=[{type: wandb, mode: offline}]")
    project.run_cli_json(*resume, env=environment)
    project.run_cli(*resume, "--set", "config.x={grid_search: [2, 4]}", env=environment)
    assert read_offline_losses(project.path / "tune_results/spec") == {2: [2, 1], 4: [4, 2]}
    assert not select.select([server], [], [], 0)[0]
