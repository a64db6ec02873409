"""Storing the source that a run uses, and reporting how it differs from the previous run's."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from tunecli.model.serialization import escape_control_characters
from tunecli.store.manifest import Manifest
from tunecli.store.source_snapshot import (
    SOURCE_SUFFIXES,
    Environment,
    SourceSnapshot,
    SourceStore,
    compute_code_version,
    compute_digest,
    find_changed_files,
)
from tunecli.worker.protocol import Job

MAX_GIT_DIFF_BYTES = 8 << 20
_GIT_TIMEOUT_S = 10
_MAX_LISTED_FILES = 5
#: `env.py` is usually a reinforcement-learning environment, but `env.sh` exports variables.
_SECRET_FILE_NAME = re.compile(
    r"(.*[_.-])?(secrets?|credentials?|passwords?|api_?keys?)(\.\w+)+|(.*[_.-])?env\.(ba|z)?sh",
    re.IGNORECASE,
)
_DISTRIBUTION_NAME = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")


def store_source(experiment_directory: str, job: Job, files: Mapping[str, bytes]) -> SourceSnapshot:
    """Store `files`, contents by absolute path, unless that version is stored already."""
    contents = {_get_relative_path(path, job.spec_dir): data for path, data in files.items()}
    digests = {path: compute_digest(content) for path, content in sorted(contents.items())}
    code_version = compute_code_version(digests)
    environment = Environment(sys.version.split()[0], get_package_versions())
    store = SourceStore(experiment_directory)
    snapshot = store.read_snapshot(code_version)
    if snapshot:
        if environment not in snapshot.environments:
            snapshot = replace(snapshot, environments=(*snapshot.environments, environment))
            store.write_metadata(snapshot)
        return snapshot

    repository = _GitRepository(job.spec_dir)
    secret_files = repository.find_ignored_files(files)
    secret_files.update(path for path in files if _may_hold_secret(path, files[path], job))
    omitted_files = {_get_relative_path(path, job.spec_dir) for path in secret_files}
    root = os.path.commonpath([job.spec_dir, *files])
    snapshot = SourceSnapshot(
        code_version=code_version,
        digests=digests,
        omitted_files=tuple(sorted(omitted_files)),
        spec_directory=_get_relative_path(job.spec_dir, root),
        git_commit=repository.commit,
        environments=(environment,),
    )
    stored_files = {path: contents[path] for path in contents.keys() - omitted_files}
    git_diff = repository.get_diff(files.keys() - secret_files, job.redact_text)
    store.write_snapshot(snapshot, stored_files, git_diff)
    return snapshot


def describe_source_changes(
    experiment_directory: str, previous_manifest: Manifest, snapshot: SourceSnapshot
) -> list[str]:
    """Return notes on how `snapshot` differs from the source that `previous_manifest` records."""
    store = SourceStore(experiment_directory)
    previous_snapshot = store.read_snapshot(previous_manifest.code_version or "")
    if previous_snapshot:
        changed_files = find_changed_files(previous_snapshot.digests, snapshot.digests)
    else:
        changed_files = find_changed_files(previous_manifest.sources, snapshot.digests)
        changed_files = [path for path in changed_files if path in previous_manifest.sources]
    if not changed_files:
        return []
    return [
        f"the source has changed since the last run ({_list_files(changed_files)}). Trials now run "
        f"code_version {snapshot.code_version}, so earlier and later results may not be comparable"
    ]


def describe_stale_results(
    experiment_directory: str, manifest: Manifest, spec_directory: str
) -> list[str]:
    """Return notes on the edits in `spec_directory` since a finished run, which runs no trial."""
    snapshot = SourceStore(experiment_directory).read_snapshot(manifest.code_version or "")
    changed_files = []
    digests = snapshot.digests if snapshot else manifest.sources
    for path, digest in digests.items():
        with suppress(OSError), open(os.path.join(spec_directory, path), "rb") as file:
            if compute_digest(file.read()) != digest:
                changed_files.append(path)
    if not changed_files:
        return []
    return [
        f"the source has changed since this run finished ({_list_files(changed_files)}), and these "
        "results are from the earlier code. To test the current code, start a new run"
    ]


def get_package_versions() -> dict[str, str]:
    """Return the installed packages' versions by normalised name.

    They come from directory names, since `importlib.metadata` would parse a file for each package.
    """
    versions: dict[str, str] = {}
    for directory in sys.path:
        with suppress(OSError):
            for match in filter(None, map(_DISTRIBUTION_NAME.fullmatch, os.listdir(directory))):
                versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(versions.items()))


class _GitRepository:
    """The repository that contains `directory`. Without one, or without git, results are empty."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._root = directory
        lines = self._run_git("rev-parse", "--show-toplevel", "HEAD").splitlines()
        self._exists = bool(lines)
        self.commit = None
        if lines:
            self._root = lines[0]
        if len(lines) == 2 and lines[1] != "HEAD":
            self.commit = lines[1]

    def find_ignored_files(self, paths: Collection[str]) -> set[str]:
        """Return the `paths` that git ignores, unless it ignores the spec's directory too."""
        if not self._exists:
            return set()
        names = self._get_names([self._directory, *paths])
        output = self._run_git("check-ignore", "-z", "--stdin", input_text="\0".join(names))
        ignored = {names[name] for name in output.split("\0") if name in names}
        if self._directory in ignored:
            return {path for path in ignored if not (path + "/").startswith(self._directory + "/")}
        return ignored

    def get_diff(self, paths: Collection[str], redact: Callable[[str], str]) -> bytes:
        """Return the uncommitted changes to `paths`, and the deletions of source files."""
        if self.commit is None:
            return b""
        names = self._get_names(paths)
        patterns = [f"*{suffix}" for suffix in SOURCE_SUFFIXES]
        patterns += [f":(literal){name}" for name in names if not name.endswith(SOURCE_SUFFIXES)]
        # A plumbing command: the user's settings for `git diff` do not apply.
        output = self._run_git("diff-index", "--name-status", "-z", "HEAD", "--", *patterns)
        fields = output.split("\0")
        changed = [
            f":(literal){name}"
            for status, name in zip(fields[::2], fields[1::2], strict=False)
            if name in names or (status == "D" and not _has_secret_name(name))
        ]
        if not changed:
            return b""
        diff = os.fsencode(redact(self._run_git("diff-index", "--patch", "HEAD", "--", *changed)))
        if len(diff) > MAX_GIT_DIFF_BYTES:
            return f"The diff is over {MAX_GIT_DIFF_BYTES >> 20} MiB and is not stored.\n".encode()
        return diff

    def _get_names(self, paths: Iterable[str]) -> dict[str, str]:
        """Return those of `paths` that are in the repository, by their name in it."""
        names = {}
        for path in paths:
            real_path = os.path.realpath(path)
            if real_path.startswith(self._root + os.sep):
                names[real_path[len(self._root) + 1 :]] = path
        return names

    def _run_git(self, *arguments: str, input_text: str = "") -> str:
        try:
            process = subprocess.run(
                ["git", "--no-optional-locks", *arguments],
                cwd=self._root,
                input=os.fsencode(input_text),
                capture_output=True,
                timeout=_GIT_TIMEOUT_S,
            )
        except OSError, subprocess.TimeoutExpired:
            return ""
        return os.fsdecode(process.stdout)


def _has_secret_name(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(".") or _SECRET_FILE_NAME.fullmatch(name) is not None


def _may_hold_secret(path: str, content: bytes, job: Job) -> bool:
    # A symbolic link with an ordinary name may lead to such a file.
    if _has_secret_name(path) or (os.path.islink(path) and _has_secret_name(os.readlink(path))):
        return True
    if not job.secrets:
        return False
    text = os.fsdecode(content)
    return job.redact_text(text) != text


def _get_relative_path(path: str, directory: str) -> str:
    """JSON and zip files cannot hold a name that is not UTF-8, so such bytes are escaped."""
    return os.fsencode(os.path.relpath(path, directory)).decode(errors="backslashreplace")


def _list_files(paths: list[str]) -> str:
    text = escape_control_characters(", ".join(paths[:_MAX_LISTED_FILES]))
    if len(paths) > _MAX_LISTED_FILES:
        text += f" and {len(paths) - _MAX_LISTED_FILES} more"
    return text
