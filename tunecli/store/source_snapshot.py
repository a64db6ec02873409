"""The versions of the user's source that an experiment has run, each in `code/<code_version>/`."""

import io
import os
from collections.abc import Mapping
from hashlib import blake2b

import msgspec

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import paths

#: Only these files, and a command's `#!` script, are source. Any other may be data or a secret.
SOURCE_SUFFIXES = (
    *(".py", ".pyx", ".sh", ".bash", ".zsh", ".R", ".r", ".jl", ".js", ".mjs", ".cjs"),
    *(".lua", ".pl", ".rb", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"),
)
METADATA_FILE = "snapshot.json"
ARCHIVE_FILE = "source.zip"
GIT_DIFF_FILE = "git.diff"


class Environment(msgspec.Struct, frozen=True):
    """The runner's Python version, and its installed packages' versions by normalised name."""

    python: str
    packages: dict[str, str]


class SourceSnapshot(msgspec.Struct, frozen=True, kw_only=True):
    """The metadata of one version. File paths are relative to the spec's directory."""

    code_version: str
    digests: dict[str, str]
    #: Files that count towards `code_version` but are not stored, since they may hold secrets.
    omitted_files: tuple[str, ...] = ()
    #: The spec's directory, relative to the root of the archive.
    spec_directory: str = "."
    #: The commit to which `GIT_DIFF_FILE` applies.
    git_commit: str | None = None
    #: Each environment in which this version was run, oldest first.
    environments: tuple[Environment, ...] = ()


def compute_digest(content: bytes) -> str:
    """Return the digest of one source file."""
    return blake2b(content, digest_size=12).hexdigest()


def compute_code_version(digests: Mapping[str, str]) -> str:
    """Return the digest of a set of files, given their `digests` by relative path."""
    return blake2b(ascii(sorted(digests.items())).encode(), digest_size=6).hexdigest()


def find_changed_files(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return the paths that were added, deleted or edited between two mappings of digests."""
    return sorted(path for path in {*before, *after} if before.get(path) != after.get(path))


class SourceStore:
    """Reads and writes the source snapshots of the experiment in `experiment_directory`."""

    def __init__(self, experiment_directory: str) -> None:
        self._directory = os.path.join(experiment_directory, file_names.CODE)

    def read_snapshot(self, code_version: str) -> SourceSnapshot | None:
        """Return the metadata of `code_version`, or None if it is missing or damaged."""
        try:
            with open(self._get_path(code_version, METADATA_FILE), "rb") as file:
                return msgspec.json.decode(file.read(), type=SourceSnapshot)
        except FileNotFoundError, msgspec.DecodeError:
            return None

    def read_files(self, snapshot: SourceSnapshot) -> dict[str, bytes]:
        """Return the stored files of `snapshot`, by path from the spec's directory.

        A path may start with `..`. Raises `TuneError` if the archive is missing or damaged.
        """
        import zipfile
        import zlib

        path = self._get_path(snapshot.code_version, ARCHIVE_FILE)
        try:
            with zipfile.ZipFile(path) as archive:
                return {
                    os.path.relpath(name, snapshot.spec_directory): archive.read(name)
                    for name in archive.namelist()
                }
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise TuneError(f"the source snapshot {path} cannot be read: {error}") from None

    def write_snapshot(
        self, snapshot: SourceSnapshot, files: Mapping[str, bytes], git_diff: bytes
    ) -> None:
        """Store `snapshot` with `files`, contents by path from the spec's directory."""
        import zipfile

        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path, content in sorted(files.items()):
                name = os.path.normpath(os.path.join(snapshot.spec_directory, path))
                archive.writestr(name, content)
        code_version = snapshot.code_version
        os.makedirs(os.path.join(self._directory, code_version), exist_ok=True)
        paths.write_atomically(self._get_path(code_version, ARCHIVE_FILE), buffer.getvalue())
        if git_diff:
            paths.write_atomically(self._get_path(code_version, GIT_DIFF_FILE), git_diff)
        self.write_metadata(snapshot)  # Last: it marks the snapshot as complete.

    def write_metadata(self, snapshot: SourceSnapshot) -> None:
        """Replace the metadata of a stored snapshot."""
        content = msgspec.json.format(msgspec.json.encode(snapshot)) + b"\n"
        paths.write_atomically(self._get_path(snapshot.code_version, METADATA_FILE), content)

    def _get_path(self, code_version: str, name: str) -> str:
        return os.path.join(self._directory, paths.sanitise_name(code_version), name)
