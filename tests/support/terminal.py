"""Running the command in a pseudo-terminal."""

import os
import pty
import termios
from contextlib import suppress


def run_in_terminal(project, *args, columns=80, env=None, on_output=lambda output: None):
    """Run tunecli with `args`, which must succeed, and return all that it wrote to the terminal.

    `on_output` is called with the bytes so far, each time that more arrive.
    """
    parent_fd, child_fd = pty.openpty()
    termios.tcsetwinsize(child_fd, (24, columns))
    env = {"TERM": "xterm", "COLUMNS": str(columns), "NO_COLOR": "", **(env or {})}
    process = project.start(*args, stdout=child_fd, stderr=child_fd, env=env)
    os.close(child_fd)
    output = b""
    with suppress(OSError):  # Linux reports the end of the output as EIO.
        while chunk := os.read(parent_fd, 65536):
            output += chunk
            on_output(output)
    os.close(parent_fd)
    assert process.wait() == 0, output
    return output.decode()
