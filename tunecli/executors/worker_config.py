"""Building a fork server's `WorkerConfig` from a spec's trainable or command."""

import os
import sys

from msgspec import Struct
from msgspec.structs import replace

from tunecli import registry
from tunecli.executors import machine
from tunecli.executors.import_scanner import ImportScanner
from tunecli.executors.pickling import build_trainable_source
from tunecli.executors.shared_parameters import load_shared_parameters
from tunecli.model.plan import Script, TrialSettings
from tunecli.worker.checkpoint_detection import pickle_mentions_checkpoints
from tunecli.worker.protocol import Job, TrainableSource, WorkerConfig

#: Preloaded for every script, in addition to its libraries.
_SCRIPT_MODULES = ("tunecli.worker.scripts.driver", "tunecli.trainable.calls")


class ImportScanResult(Struct, frozen=True):
    """The result of `scan_trainable`."""

    worker_config: WorkerConfig
    #: A digest of each of the user's files that the trainable imports, by path.
    file_digests: dict[str, str]
    #: The top-level modules that are imported but were not found.
    unresolved_modules: frozenset[str]


def scan_trainable(job: Job, settings: TrialSettings) -> ImportScanResult:
    """Read the source of `settings.run` without running it, and configure workers for `job`."""
    if isinstance(settings.run, Script):
        return _scan_script(job, settings)
    source = settings.run
    if not isinstance(source, TrainableSource):  # On a cluster node, the runner has converted it.
        source = build_trainable_source(source, load_shared_parameters(job))
    references = [source.run] if isinstance(source.run, str) else []
    if job.shared_parameters:  # Their values may be instances of the classes in those files.
        references += job.shared_parameters.get_references().values()
    search_path = []
    for reference in references:
        search_path += registry.get_search_path(reference, job.spec_dir)
    search_path += job.python_path
    scanner = ImportScanner(search_path)
    for reference in references:
        _scan_reference(scanner, reference, job.spec_dir)
    for module in source.imports:
        scanner.scan_module(module)
    scanner.scan_deferred_imports()
    config = _build_worker_config(job, settings, source, scanner, search_path)
    return ImportScanResult(config, scanner.file_digests, frozenset(scanner.unresolved_modules))


def _scan_script(job: Job, settings: TrialSettings) -> ImportScanResult:
    from tunecli.worker.scripts import command_line, program

    resolver = program.CommandResolver(job)
    constant_words = command_line.get_constant_prefix(settings.run.words, job.spec_dir)
    entry = resolver.resolve_python_entry(constant_words)
    search_path = []
    if entry:
        search_path = [*entry.search_path, *job.python_path]
    scanner = ImportScanner(search_path)
    if entry and entry.path:
        if entry.package:
            scanner.scan_module(entry.package)
        scanner.scan_file(entry.path, entry.package, as_main=True)
        scanner.scan_deferred_imports()
    # The user's directories are on the script's `sys.path` only, not on that of its worker.
    config = _build_worker_config(job, settings, TrainableSource(settings.run), scanner, [])
    libraries: tuple[str, ...] = _SCRIPT_MODULES
    if not config.uses_spawn:
        libraries += config.libraries
    config = replace(config, libraries=libraries, mentions_checkpoints=False)
    if "MLFLOW_DISABLE_TELEMETRY" not in {**os.environ, **job.env_vars}:  # Read at its import.
        config.environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    if not entry:
        for word in constant_words[:2]:  # The program, or an interpreter and its script.
            if not os.path.isabs(word) or word.startswith(job.spec_dir + os.sep):
                scanner.record_script_digest(os.path.join(resolver.working_directory, word))
    digests = {os.path.normpath(path): digest for path, digest in scanner.file_digests.items()}
    return ImportScanResult(config, digests, frozenset(scanner.unresolved_modules))


def _build_worker_config(
    job: Job,
    settings: TrialSettings,
    source: TrainableSource,
    scanner: ImportScanner,
    search_path: list[str],
) -> WorkerConfig:
    environment = {**os.environ, **job.env_vars}
    can_preload = not _are_all_imports_lazy(environment)
    libraries: tuple[str, ...] = ()
    if can_preload:
        libraries = tuple(scanner.libraries)
    uses_spawn = job.start_method == "spawn"
    if job.start_method == "auto":
        uses_spawn = sys.platform != "linux"
    pickled = source.pickled or b""
    return WorkerConfig(
        job=job,
        source=source,
        environment=machine.get_thread_variables(settings.resources, environment),
        search_path=list(dict.fromkeys(search_path)),
        libraries=libraries,
        user_packages=frozenset(scanner.user_packages),
        user_files=tuple(scanner.file_digests),
        files_with_setup=frozenset(scanner.files_with_setup),
        records_imports=can_preload,
        uses_spawn=uses_spawn,
        assigns_gpus="gpu" in settings.resources,
        mentions_checkpoints=scanner.mentions_checkpoints or pickle_mentions_checkpoints(pickled),
    )


def _are_all_imports_lazy(environment: dict[str, str]) -> bool:
    return "all" in (environment.get("PYTHON_LAZY_IMPORTS"), sys._xoptions.get("lazy_imports"))


def _scan_reference(scanner: ImportScanner, reference: str, spec_dir: str) -> None:
    """Scan the module of `reference`, which is `file.py:name` or `module:name`."""
    path = registry.get_reference_path(reference, spec_dir)
    if path:
        _, module = registry.find_import_root(path)
        top_name = module.partition(".")[0]
        package = module.rpartition(".")[0]
        # A file named like a standard module is loaded under another name, so it shadows nothing.
        if top_name not in sys.stdlib_module_names:
            scanner.user_packages.add(top_name)
        if package:
            scanner.scan_module(package)
        scanner.scan_file(path, package)
    else:
        module = reference.rpartition(":")[0]
        top_name = module.partition(".")[0]
        if top_name != "tunecli" and top_name not in sys.stdlib_module_names:
            scanner.user_packages.add(top_name)
        scanner.scan_module(module)
