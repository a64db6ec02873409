"""Archiving the user's code for the nodes, and translating paths between runner and node."""

import io
import os
import pickle
import site
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from tunecli import registry
from tunecli.executors import worker_config
from tunecli.executors.cluster.arguments import NodeInfo, SourceFile
from tunecli.executors.file_selection import IGNORE_FILE, FileSelection, is_inside_directories
from tunecli.executors.import_scanner import ImportScanner
from tunecli.executors.source_collector import SourceCollector
from tunecli.executors.worker_config import ImportScanResult
from tunecli.model.errors import TuneError
from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.model.plan import Script, TrialSettings
from tunecli.worker.protocol import Job, TrainableSource

# In a node's scratch directory. Below these two, files have their absolute paths on the runner.
CODE_DIRECTORY = "code"
RESTORE_DIRECTORY = "restore"
MAX_BYTES = 512 << 20
MAX_FILE_COUNT = 50_000

_LIBRARY_DIRECTORIES = (PACKAGE_DIRECTORY, *site.getsitepackages(), site.getusersitepackages())


def extract_archive(file: BinaryIO, scratch_directory: str) -> None:
    """Extract one of `CodePackager.archives` into the code directory of `scratch_directory`."""
    with tarfile.open(fileobj=file) as archive:
        # The runner created the archive, and its links to outside directories are intended.
        archive.extraction_filter = lambda member, path: member
        archive.extractall(os.path.join(scratch_directory, CODE_DIRECTORY))


def to_node_path(scratch_directory: str, path: str) -> str:
    """Return the path of the copy of the runner's absolute `path` in `scratch_directory`."""
    return os.path.normpath(f"{scratch_directory}/{CODE_DIRECTORY}/{path}")


def to_runner_paths(scratch_directory: str, text: str) -> str:
    """Return a node's `text` with the paths in `scratch_directory` replaced by the runner's."""
    for name in (CODE_DIRECTORY, RESTORE_DIRECTORY):
        text = text.replace(f"{scratch_directory}/{name}/", "/")
    return text


class CodePackage(Struct, frozen=True):
    """A trainable whose files have been archived."""

    job: Job
    source: TrainableSource
    #: The path of `source` in the archive, if it holds a pickle.
    source_path: str
    archived_paths: set[str]
    file_digests: dict[str, str]
    #: The directories from which the user's modules are imported.
    import_roots: list[str]

    def get_node_job(self, node: NodeInfo) -> Job:
        """Return `job` with the paths of `node`."""
        job = self.job
        scratch_directory = node.scratch_directory
        env_vars = dict(job.env_vars)
        if isinstance(self.source.run, Script) and self.import_roots:
            entries = [to_node_path(scratch_directory, root) for root in self.import_roots]
            entries += filter(None, [env_vars.get("PYTHONPATH"), node.python_path])
            env_vars["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))
        python_path = [
            to_node_path(scratch_directory, os.path.abspath(path)) for path in job.python_path
        ]
        return replace(
            job,
            spec_dir=to_node_path(scratch_directory, job.spec_dir),
            working_dir=job.working_dir and self._translate_path(node, job.working_dir),
            python_path=tuple(python_path),
            env_vars=env_vars,
        )

    def get_node_working_directory(self, node: NodeInfo) -> str | None:
        """Return the trials' working directory on `node`, if it is in the copy of the code."""
        directory = self.job.working_dir
        if directory is None and isinstance(self.source.run, Script):
            directory = self.job.spec_dir
        if directory and directory in self.archived_paths:
            return to_node_path(node.scratch_directory, directory)
        return None

    def get_node_settings(self, node: NodeInfo, settings: TrialSettings) -> TrialSettings:
        """Return `settings` with the paths of `node`, and without callables."""
        run: Any = self.source.run
        if isinstance(run, Script):
            run = replace(run, words=tuple(self._translate_path(node, word) for word in run.words))
        elif run:
            location, _, name = run.rpartition(":")
            run = f"{self._translate_path(node, os.path.expanduser(location))}:{name}"
        if self.source.pickled:
            run = SourceFile(to_node_path(node.scratch_directory, self.source_path), run)
        return replace(settings, run=run, stop=replace(settings.stop, functions=()))

    def _translate_path(self, node: NodeInfo, path: str) -> str:
        if os.path.normpath(path) in self.archived_paths:
            return to_node_path(node.scratch_directory, path)
        return path


class CodePackager:
    """Archives each file once, so a node that joins later gets the same code as the first."""

    def __init__(self) -> None:
        self.archives: list[BinaryIO] = []
        #: By job name.
        self.sources: defaultdict[str, SourceCollector] = defaultdict(SourceCollector)
        self._archived_paths: set[str] = set()
        self._link_paths: set[str] = set()
        self._total_bytes = 0

    def build_package(self, job: Job, settings: TrialSettings) -> CodePackage:
        """Add an archive of the files that `settings.run` needs and no earlier archive has."""
        scan_result = worker_config.scan_trainable(job, settings)
        self.sources[job.name].add_trainable(scan_result)
        source = scan_result.worker_config.source
        is_script = isinstance(source.run, Script)
        import_scan = scan_result
        if not is_script:
            import_scan = _scan_with_import_path(job, settings, source)
        import_roots, package_paths = _find_user_packages(import_scan)
        source_path = f"/.tunecli/source{len(self.archives)}"
        entries = self._select_entries(_find_root_directories(job, source), package_paths)
        self._write_archive(entries, self.sources[job.name].files, source, source_path)
        if is_script and package_paths:  # Python puts a script's directory on the path itself.
            script_directory = os.path.dirname(package_paths[0])
            import_roots = [root for root in import_roots if root != script_directory]
        job = replace(job, python_path=tuple(dict.fromkeys([*job.python_path, *import_roots])))
        return CodePackage(
            job, source, source_path, self._archived_paths, scan_result.file_digests, import_roots
        )

    def close(self) -> None:
        """Delete the archives."""
        for archive in self.archives:
            archive.close()

    def _select_entries(self, roots: list[str], package_paths: list[str]) -> dict[str, int | None]:
        """Return the new paths with their sizes, which are None for links that stay links."""
        entries = {}
        # Innermost first: a path that is known to be needed is sent even if hidden or a link.
        for start_path in sorted({*roots, *package_paths}, key=len, reverse=True):
            enclosing_roots = [root for root in roots if is_inside_directories(start_path, [root])]
            root = min(enclosing_roots, key=len, default=start_path)
            for path, size in FileSelection(root).walk_files(start_path):
                # Extracting below a link would write outside the node's scratch directory.
                if path in self._archived_paths or self._is_below_link(path):
                    continue
                self._archived_paths.add(path)
                if size is None:
                    self._link_paths.add(path)
                self._total_bytes += size or 0
                entries[path] = size
                if self._total_bytes > MAX_BYTES or len(self._archived_paths) > MAX_FILE_COUNT:
                    raise TuneError(
                        f"{root} is too large to send to the nodes: the limit is "
                        f"{MAX_BYTES >> 20} MiB and {MAX_FILE_COUNT:,} files, and {path} passed "
                        f"it. List what trials do not need in {os.path.join(root, IGNORE_FILE)}"
                    )
        return entries

    def _write_archive(
        self,
        entries: dict[str, int | None],
        snapshot_files: dict[str, bytes],
        source: TrainableSource,
        source_path: str,
    ) -> None:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self.archives.append(file)
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path, size in entries.items():
                archive.dereference = size is not None
                if path in snapshot_files:  # The file on disk may have been edited since.
                    member = _make_owner_writable(archive.gettarinfo(path))
                    member.size = len(snapshot_files[path])
                    archive.addfile(member, io.BytesIO(snapshot_files[path]))
                else:
                    archive.add(path, recursive=False, filter=_make_owner_writable)
            if source.pickled:
                with tempfile.NamedTemporaryFile() as source_file:
                    pickle.dump(source, source_file, pickle.HIGHEST_PROTOCOL)
                    source_file.flush()
                    archive.add(source_file.name, source_path)
        file.flush()

    def _is_below_link(self, path: str) -> bool:
        if not self._link_paths:
            return False
        return not self._link_paths.isdisjoint(map(str, PurePath(path).parents))


def _find_root_directories(job: Job, source: TrainableSource) -> list[str]:
    """Return the directories that are sent with all their selected files."""
    roots = [job.spec_dir]
    if job.working_dir and is_inside_directories(job.spec_dir, [job.working_dir]):
        roots.append(job.working_dir)
    if isinstance(source.run, Script):
        named = _find_named_directories(source.run, job.working_dir or job.spec_dir)
        roots += [directory for directory in named if not is_inside_directories(directory, roots)]
    elif source.run:
        path = registry.get_reference_path(source.run, job.spec_dir)
        if path:
            roots.append(registry.find_import_root(path)[0])
    return roots


def _find_user_packages(scan_result: ImportScanResult) -> tuple[list[str], list[str]]:
    """Return the import roots and the paths of the user's top-level modules and packages.

    They may be outside the spec's directory: in an editable install, or on PYTHONPATH.
    """
    config = scan_result.worker_config
    import_roots = []
    package_paths = []
    for path in scan_result.file_digests:
        if is_inside_directories(path, _LIBRARY_DIRECTORIES):
            continue
        root, top_name = _find_import_root(path, [*config.search_path, *sys.path])
        package_paths.append(os.path.join(root, top_name))
        if top_name.removesuffix(".py") in config.user_packages:
            import_roots.append(root)
    return import_roots, package_paths


def _scan_with_import_path(
    job: Job, settings: TrialSettings, source: TrainableSource
) -> ImportScanResult:
    """Scan `source`, and the modules that a local trial would find through the import path."""
    if job.python_path:  # A program's configs and late imports can need any of its modules.
        scanner = ImportScanner(list(job.python_path))
        main_path = getattr(sys.modules["__main__"], "__file__", None)
        if main_path and not is_inside_directories(main_path, _LIBRARY_DIRECTORIES):
            scanner.scan_file(main_path, as_main=True)
            scanner.scan_deferred_imports()
        loaded_names = {name.partition(".")[0] for name in list(sys.modules)} - {"__main__"}
        module_names = sorted(loaded_names | scanner.user_packages)
        source = replace(source, imports=(*source.imports, *module_names))
    entries = filter(None, job.env_vars.get("PYTHONPATH", "").split(os.pathsep))
    job = replace(job, python_path=(*map(os.path.abspath, entries), *job.python_path))
    return worker_config.scan_trainable(job, replace(settings, run=source))


def _make_owner_writable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Otherwise the extracted entry could not be deleted."""
    member.mode |= 0o600
    if member.isdir():
        member.mode |= 0o100
    return member


def _find_named_directories(script: Script, working_directory: str) -> Iterator[str]:
    """Yield the directories of the files that `script` names by relative paths, as `../a.py`."""
    for word in script.words:
        path = os.path.normpath(os.path.join(working_directory, word.removeprefix("{spec_dir}/")))
        if not os.path.isabs(word) and os.path.isfile(path):
            yield os.path.dirname(path)


def _find_import_root(path: str, search_path: list[str]) -> tuple[str, str]:
    """Return the directory from which the module at `path` is imported, and its entry there."""
    root = registry.find_import_root(path)[0]
    candidates = [
        directory
        for directory in map(os.path.abspath, search_path)
        if is_inside_directories(root, [directory])
    ]
    root = max(candidates, key=len, default=root)
    return root, os.path.relpath(path, root).partition(os.sep)[0]
