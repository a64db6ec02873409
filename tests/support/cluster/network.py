"""Running a project's commands inside the network namespace of a test cluster."""

import subprocess
import sys


def attach_project(project, cluster):
    """Make `project.start` run commands with the `command_prefix` and `env` of `cluster`."""
    project.env |= cluster.env

    def start_process(*args, env=None, program=("-P", "-m", "tunecli"), launcher=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(
            [*cluster.command_prefix, *launcher, sys.executable, *program, *map(str, args)],
            cwd=project.path,
            env={**project.env, **(env or {})},
            text=True,
            **options,
        )

    project.start = start_process
