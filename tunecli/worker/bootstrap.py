"""Starting tunecli's code in a new interpreter.

Keep its imports light: a run starts the fork server with this module before it imports the rest.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from tunecli.model.package_paths import PACKAGE_PARENT

#: Holds a fork server's tag in its environment, and so in that of all its descendants.
PROCESS_TAG_VARIABLE = "TUNECLI_FORK_SERVER"

#: The option letter for each field of `sys.flags`. A level of 2 repeats the letter, as in -OO.
_FLAG_OPTIONS = {
    "optimize": "O",
    "bytes_warning": "b",
    "dont_write_bytecode": "B",
    "no_user_site": "s",
    "ignore_environment": "E",
    "isolated": "I",
}


def get_interpreter_options() -> list[str]:
    """Return the options, such as -O and -X utf8, that give a child this interpreter's modes."""
    options = []
    for field, letter in _FLAG_OPTIONS.items():
        level = getattr(sys.flags, field)
        if level:
            options.append("-" + letter * level)
    for warning_filter in sys.warnoptions:
        options.append(f"-W{warning_filter}")
    for name, value in sys._xoptions.items():
        if value is True:
            options.append(f"-X{name}")
        else:
            options.append(f"-X{name}={value}")
    return options


def build_python_command(
    module: str, function: str, argument: int, options: Sequence[str] = ()
) -> list[str]:
    """Return the command that calls `module.function(argument)` in Python with `options`."""
    # -P keeps the working directory off the path, where a user's file could shadow a library.
    code = (
        f"import sys; sys.path += {{{PACKAGE_PARENT!a}}} - {{*sys.path}}; del sys; "
        f"__import__({module!a}, fromlist='_').{function}({argument})"
    )
    return [sys.executable, *options, "-P", "-c", code]


def spawn_process(command: Sequence[str], **popen_arguments: Any) -> int:
    """Start `command` and return its pid. The caller reaps it with `os.waitpid`."""
    process = subprocess.Popen(command, **popen_arguments)
    # Otherwise `subprocess` would reap the process when it next starts one, and lose its status.
    process.returncode = 0
    return process.pid


class ForkServerProcess:
    """The runner's handle on a new fork server, which waits for its `WorkerConfig`.

    Args:
        env_vars: Added to the fork server's environment.
        inherit_options: Whether it gets this interpreter's command-line options.
    """

    def __init__(
        self, env_vars: dict[str, str] | None = None, inherit_options: bool = True
    ) -> None:
        self.process_tag = os.urandom(8).hex()
        self.connection, child_socket = socket.socketpair()
        options = []
        if inherit_options:
            options = get_interpreter_options()
        # A fixed hash seed keeps the order of sets the same in a resume as in the first run.
        environment = {
            "PYTHONHASHSEED": "0",
            **os.environ,
            **(env_vars or {}),
            PROCESS_TAG_VARIABLE: self.process_tag,
        }
        with child_socket:
            descriptor = child_socket.fileno()
            self._process = subprocess.Popen(
                build_python_command("tunecli.worker.fork_server", "main", descriptor, options),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
                start_new_session=True,  # So that the terminal's Ctrl-C does not signal it.
            )
        self.pid = self._process.pid

    def close(self) -> int:
        """Disconnect, wait for the server and its workers to exit, and return its exit code."""
        self.connection.close()
        return self._process.wait()
