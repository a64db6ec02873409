"""The Ray `runtime_env` that gives nodes this version of tunecli.

The user's code is not part of it. Ray shares one cached copy of a `working_dir` among all jobs and
keeps it after the run, but trials write to their code's directory, which may also hold secrets.
"""

import os
import shutil
import tempfile
import threading
import time
from functools import partial
from importlib.util import find_spec

import cloudpickle
import msgspec

from tunecli.executors.cluster import ray_internals
from tunecli.executors.cluster.cleanup import start_cleanup_process
from tunecli.model.package_paths import PACKAGE_DIRECTORY, get_schemas_directory

#: Ray deletes a package that no actor has used for 10 minutes, so the upload is repeated.
_UPLOAD_VALIDITY_S = 120.0
_DEPENDENCY_DIRECTORY = "_dependencies"
#: Appended to the copy's `__init__.py`. Libraries that a node has installed take precedence.
_ADD_DEPENDENCIES_TO_PATH = f"""
__import__("sys").path.append(__path__[0] + "/{_DEPENDENCY_DIRECTORY}")
"""


class RuntimePackage:
    """A temporary copy of tunecli, with its schemas and the libraries that a node needs for it."""

    def __init__(self) -> None:
        self._parent_directory = tempfile.TemporaryDirectory(prefix="tunecli_package_")
        self._cleanup_descriptor = start_cleanup_process(self._parent_directory.name)
        self.directory = os.path.join(self._parent_directory.name, "tunecli")
        self._lock = threading.Lock()
        self._uri = ""
        self._expiry_time = 0.0
        copy_tree = partial(
            shutil.copytree,
            ignore=shutil.ignore_patterns("__pycache__"),
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
        copy_tree(PACKAGE_DIRECTORY, self.directory)
        for directory, _, _ in os.walk(self.directory):
            os.chmod(directory, 0o700)  # The installed package may be read-only.
        copy_tree(get_schemas_directory(), os.path.join(self.directory, "schemas"))
        for library in (msgspec, cloudpickle):
            target = os.path.join(self.directory, _DEPENDENCY_DIRECTORY, library.__name__)
            copy_tree(library.__path__[0], target)
        nvml_spec = find_spec("pynvml")  # It is a single module, and slow to import.
        if nvml_spec and nvml_spec.origin:
            shutil.copy(nvml_spec.origin, os.path.join(self.directory, _DEPENDENCY_DIRECTORY))
        with open(os.path.join(self.directory, "__init__.py"), "a") as file:
            file.write(_ADD_DEPENDENCIES_TO_PATH)

    def upload(self) -> str:
        """Return the package's URI for `py_modules`, uploading it if necessary."""
        with self._lock:
            if time.monotonic() >= self._expiry_time:
                self._uri = ray_internals.upload_module(self.directory)
                self._expiry_time = time.monotonic() + _UPLOAD_VALIDITY_S
            return self._uri

    def close(self) -> None:
        """Delete the copy."""
        self._parent_directory.cleanup()
        os.close(self._cleanup_descriptor)
