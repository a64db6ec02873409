"""SIGKILL the runner at random moments, delete its directory, and resume from the bucket alone.

python -m tests.support.storage_kill_campaign 100
"""

import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import wait_until
from tests.support.project import Project
from tests.support.s3_server import BUCKET, S3Server
from tests.support.storage_runs import assert_copy_of, read_trial_outputs, write_chain_project
from tunecli.store.remote.location import get_remote_url

WRITE_REQUEST_PATTERN = re.compile("(PUT|DELETE) /")
LONG_RUN = {"stop": {"training_iteration": 60}, "keep_checkpoints_num": 2}


def read_stored_objects(server, prefix):
    return {key.removeprefix(prefix): server.read_object(key) for key in server.list_keys(prefix)}


def kill_after_random_writes(runner, server, rng):
    """Kill `runner` after a random number of writes to `server`, which machine load cannot skew."""
    with server.log_path.open() as log:
        log.seek(0, 2)
        for _ in range(rng.randrange(1, 60)):
            wait_until(
                lambda: (
                    any(map(WRITE_REQUEST_PATTERN.search, iter(log.readline, "")))
                    or runner.poll() is not None
                )
            )
    time.sleep(rng.uniform(0, 0.02))
    runner.kill()


def run_kill_campaign(project, server, min_kill_count, seed=0):
    """Kill runs `min_kill_count` times. Return the counts of kills and of checkpoint restores."""
    results = project.path / "tune_results"
    write_chain_project(project, **LONG_RUN).run_cli("run", "spec.json", "-q")
    expected = read_trial_outputs(project)
    rng = random.Random(seed)
    kill_count = 0
    restore_count = 0
    while kill_count < min_kill_count:
        prefix = f"kills_{kill_count}_{rng.random()}"
        write_chain_project(project, upload_dir=f"s3://{BUCKET}/{prefix}", **LONG_RUN)
        while True:
            shutil.rmtree(results, ignore_errors=True)
            runner = project.start("run", "spec.json", "--resume", "-j", 2, env={"STEP_S": "0.03"})
            if kill_count < min_kill_count:
                kill_after_random_writes(runner, server, rng)
            output = runner.communicate()[1]
            assert runner.returncode in (0, -9), output
            assert "damaged" not in output
            wait_until(lambda: not project.list_processes())
            if runner.returncode == 0:
                break
            kill_count += 1
        assert read_trial_outputs(project) == expected
        remote_prefix = get_remote_url(str(results / "spec")).removeprefix(f"s3://{BUCKET}/")
        assert_copy_of(results / "spec", read_stored_objects(server, f"{remote_prefix}/"))
        lines = (results / "spec/journal.jsonl").read_bytes().splitlines()
        assert not any(b'"damaged"' in line for line in lines)
        restore_count += sum(b'"Restored"' in line and b'"rows":0' not in line for line in lines)
    return kill_count, restore_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        server = S3Server(Path(root))
        project = Project(Path(root, "project"))
        try:
            server.start()
            project.env |= server.env
            print(
                "{} kills, {} restores".format(
                    *run_kill_campaign(project, server, int(sys.argv[1]), 1)
                )
            )
        finally:
            server.close()
