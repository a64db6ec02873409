"""A temporary user project in which tests run the real command."""

import json
import os
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]


class Project:
    """A user's directory, in which the real command runs."""

    def __init__(self, path):
        self.path = path
        self.marker = uuid.uuid4().hex
        self.env = {**os.environ, "TEST_PROJECT": self.marker, "COLUMNS": "120"}
        for name in ("TUNE_RESULT_DIR", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
            self.env.pop(name, None)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, *args, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "tunecli", *map(str, args)],
            cwd=self.path,
            env={**self.env, **(env or {})},
            text=True,
            **options,
        )

    def run_cli(self, *args, status=0, env=None):
        process = self.start(*args, env=env)
        stdout, stderr = process.communicate()
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(args, status, stdout, stderr)

    def run_cli_json(self, *args, **options):
        return json.loads(self.run_cli(*args, "--format", "json", **options).stdout)

    def list_trial_directories(self, name="spec"):
        return sorted(path.parent for path in self.path.glob(f"tune_results/{name}/*/params.json"))

    def read_results(self, name="spec"):
        """Each trial's rows of result.json."""
        return [
            [json.loads(line) for line in (trial / "result.json").read_text().splitlines()]
            for trial in self.list_trial_directories(name)
        ]

    def list_processes(self):
        """Everything alive that descends from a command that this project started."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_PROJECT") == self.marker
        ]
