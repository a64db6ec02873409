"""What `tunecli rerun` gives its trial: the stored source, and the user's terminal."""

import os
import socket
import termios
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from tunecli.store.source_snapshot import compute_digest


def find_edited_files(digests: Mapping[str, str], spec_directory: str) -> list[str]:
    """Return the paths in `digests` whose files in `spec_directory` now differ or are missing."""
    edited_paths = []
    for path, digest in digests.items():
        with suppress(OSError), open(os.path.join(spec_directory, path), "rb") as file:
            if compute_digest(file.read()) == digest:
                continue
        edited_paths.append(path)
    return edited_paths


def build_source_tree(files: Mapping[str, bytes], spec_directory: str, root: str) -> str:
    """Reproduce the file system under `root`, with `files`, contents by absolute path, replaced.

    Everything beside those files and their ancestors is a symbolic link to the original, so code
    finds its data by the usual relative paths. Returns the counterpart of `spec_directory`.
    """
    directories = set()
    for directory in {spec_directory, *map(os.path.dirname, files)}:
        os.makedirs(root + directory, exist_ok=True)
        while directory not in directories:
            directories.add(directory)
            directory = os.path.dirname(directory)
    for path, content in files.items():
        with open(root + path, "wb") as file:
            file.write(content)
        if content.startswith(b"#!"):
            os.chmod(root + path, 0o700)
    for directory in directories:
        names: list[str] = []
        with suppress(OSError):
            names = os.listdir(directory)
        for name in names:
            path = os.path.join(directory, name)
            if name != "__pycache__" and not os.path.lexists(root + path):
                os.symlink(path, root + path)
    return root + spec_directory


@contextmanager
def serve_terminal(socket_path: str, output_descriptor: int) -> Iterator[None]:
    """Send standard input, `output_descriptor` and standard error to each client of `socket_path`.

    The terminal's settings are restored afterwards, since a killed debugger may have changed them.
    """
    attributes = termios.tcgetattr(0) if os.isatty(0) else None
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(socket_path)
        server.listen()

        def send_descriptors() -> None:
            with suppress(OSError):  # The server has been shut down.
                while True:
                    connection, _ = server.accept()
                    with connection:
                        socket.send_fds(connection, [b"\0"], [0, output_descriptor, 2])

        threading.Thread(target=send_descriptors, name="terminal", daemon=True).start()
        try:
            yield
        finally:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            if attributes and termios.tcgetattr(0) != attributes:
                termios.tcsetattr(0, termios.TCSANOW, attributes)
