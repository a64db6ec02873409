"""Converts between an `Experiment` and its manifest, `experiment.json`."""

import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from tunecli import __version__, registry
from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.model.plan import Plan
from tunecli.model.serialization import pack_value
from tunecli.runner.replacements import check_names_registered
from tunecli.spec.experiment import Experiment
from tunecli.spec.migration import migrate_recorded_spec, remove_migration_marks
from tunecli.store.manifest import Manifest
from tunecli.store.pickles import ForeignObject, PickleStore
from tunecli.store.source_snapshot import SourceSnapshot
from tunecli.store.writer import ExperimentWriter

#: The name, in the pickle store, of the trainables and environments that the program registered.
_REGISTRATIONS_NAME = "registered"
#: Matches the standard library and site-packages of a Python 3, and captures its minor version.
_PYTHON_LIBRARY_PATTERN = re.compile(r"/lib(?:64)?/python3\.?(\d+)t?(?:\.zip|/|$)")


def build_manifest(
    experiment: Experiment,
    plan: Plan,
    writer: ExperimentWriter,
    source_digests: dict[str, str],
    snapshot: SourceSnapshot,
    python_path: Sequence[str],
    is_smoke_test: bool,
    previous_manifest: Manifest | None,
) -> Manifest:
    """Return the manifest of `experiment`, and pickle the objects that a resume will need.

    Args:
        experiment: The experiment to describe.
        plan: The plan of `experiment`, which gives the seed.
        writer: The writer of the experiment directory.
        source_digests: The digest of each of the trainable's source files, by absolute path.
        snapshot: The stored version of the source.
        python_path: The import path for trials, if the Python API started the run.
        is_smoke_test: Whether this is a `--smoke` run.
        previous_manifest: The manifest that this one replaces, on a resume.
    """
    pickle_store = writer.pickle_store
    trainables = [settings.run for settings in experiment.get_distinct_settings()]
    if python_path:
        registrations = registry.export_registrations(trainables)
        if registrations:
            pickle_store.put_named_object(_REGISTRATIONS_NAME, registrations)
    spec = pack_spec(experiment, plan, pickle_store)
    created = time.time()
    git_commit = snapshot.git_commit
    if previous_manifest:
        pickle_store.record_successors(previous_manifest.spec, spec)
        created = previous_manifest.created
        git_commit = previous_manifest.git_commit
    relative_digests = {
        os.path.relpath(path, experiment.base_dir): digest
        for path, digest in source_digests.items()
        if not path.startswith(PACKAGE_DIRECTORY)
    }
    return Manifest(
        name=experiment.name,
        created=created,
        seed=plan.seed,
        spec=spec,
        objectives=plan.objectives,
        repeats=plan.repeats,
        task_keys=plan.task_keys,
        smoke=is_smoke_test,
        spec_dir=experiment.base_dir,
        spec_dir_relative=os.path.relpath(experiment.base_dir, writer.path),
        sources=relative_digests,
        code_version=snapshot.code_version,
        versions={"tunecli": __version__, "python": sys.version.split()[0]},
        git_commit=git_commit,
        python_path=tuple(python_path),
    )


def pack_spec(experiment: Experiment, plan: Plan, pickle_store: PickleStore) -> dict[str, Any]:
    """Return the spec of `experiment`, with the seed of `plan`, as a manifest records it."""
    recorded_spec = remove_migration_marks(experiment.spec) | {"seed": plan.seed}
    spec: dict[str, Any] = pack_value(recorded_spec, pickle_store.put_object)
    return spec


def locate_spec_directory(manifest: Manifest, experiment_directory: str) -> str:
    """Return the candidate directory that has the most of the source files in `manifest`.

    On a tie, the path relative to `experiment_directory` wins, so that a copied project runs the
    copy's code. The recorded absolute path is next, and the current directory last.
    """
    relative_path = os.path.normpath(os.path.join(experiment_directory, manifest.spec_dir_relative))
    candidates = [relative_path, manifest.spec_dir]
    if not manifest.sources:  # No file identifies the directory, so prefer the recorded path.
        candidates.reverse()

    def count_source_files(directory: str) -> int:
        return sum(os.path.exists(os.path.join(directory, path)) for path in manifest.sources)

    return max([*filter(os.path.isdir, candidates), os.getcwd()], key=count_source_files)


def relocate_python_path(manifest: Manifest, spec_dir: str) -> list[str]:
    """Return the import path in `manifest`, with entries inside the project moved to `spec_dir`.

    The libraries of other Python versions are omitted: they would shadow this version's.
    """
    python_path = []
    for entry in manifest.python_path:
        if _is_foreign_library(entry):
            continue
        if (entry + os.sep).startswith(manifest.spec_dir + os.sep):
            python_path.append(spec_dir + entry.removeprefix(manifest.spec_dir))
        else:
            python_path.append(entry)
    return python_path


def _is_foreign_library(path: str) -> bool:
    match = _PYTHON_LIBRARY_PATTERN.search(path)
    return match is not None and int(match[1]) != sys.version_info.minor


def restore_experiment(
    manifest: Manifest,
    spec: dict[str, Any],
    directory: str,
    pickle_store: PickleStore,
    spec_dir: str,
) -> Experiment:
    """Build the experiment from `spec`, the unpacked spec of `manifest`, with code in `spec_dir`.

    The trainables and environments in `pickle_store`, that of `directory`, are registered again.
    """
    if pickle_store.has_object(_REGISTRATIONS_NAME):
        registrations = pickle_store.load_object(_REGISTRATIONS_NAME)
        if isinstance(registrations, ForeignObject):
            check_names_registered(registrations, spec, directory)
        else:
            registry.import_registrations(registrations)
    return Experiment.from_json(manifest.name, migrate_recorded_spec(spec), spec_dir)
