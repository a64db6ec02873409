"""Pickling a trainable for a trial's process.

Large data is dumped first, and then the trainable, by one pickler. The fork server loads the
first pickle and each forked trial the second, with one unpickler whose memo preserves identity.
"""

import io
import pickle
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType, NoneType
from typing import Any

from msgspec.structs import replace

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.model.pickling import Pickler, is_pickled_by_value
from tunecli.model.serialization import describe_object
from tunecli.worker.main_module import restore_definition
from tunecli.worker.protocol import TrainableSource

#: A larger tensor is pickled as an array, since torch would copy it in each trial.
_SHARED_TENSOR_BYTES = 1 << 20
#: A container with this many items is loaded once, by the fork server.
_MIN_SHARED_LENGTH = 500
#: Unpickling their objects runs none of the user's code, and starts nothing that a fork would lose.
_DATA_LIBRARIES = frozenset({"numpy", "pandas", "pyarrow", "scipy"})
_DATA_PACKAGES = _DATA_LIBRARIES | {
    *("array", "builtins", "collections", "datetime", "decimal", "pathlib", "uuid", "zoneinfo")
}
_SCALAR_TYPES = (str, int, float, bool, NoneType, bytes, bytearray)


class _UserCodeInDataError(Exception):
    """A large value refers to the user's code, so the fork server cannot load it."""


class _TrialPickler(Pickler):
    """Has a trial bind the calling program's functions and classes in its own `__main__`."""

    #: Whether a pickled definition is an attribute of this process's `__main__`.
    uses_main_module = False

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if not is_pickled_by_value(reduction) or value.__module__ != "__main__":
            return reduction
        name = value.__qualname__
        # In `tunecli resume`, the definition came from a pickle and `__main__` is tunecli's.
        bound_value = vars(sys.modules["__main__"]).get(name)
        is_from_tunecli = str(getattr(bound_value, "__module__", "")).startswith("tunecli.")
        if bound_value is value:
            self.uses_main_module = True
        elif not name.isidentifier() or (bound_value is not None and not is_from_tunecli):
            name = None
        return (*reduction[:-1], partial(restore_definition, reduction[-1], name))


def pickle_for_trial(value: object) -> bytes:
    """Return a pickle of `value` that only a trial's process may load."""
    file = io.BytesIO()
    _TrialPickler(file).dump(value)
    return file.getvalue()


class _RecordingPickler(_TrialPickler):
    """Records the modules that unpickling will import, and keeps array buffers out of band."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self.views: list[pickle.PickleBuffer] = []
        self.imports: dict[str, None] = {}
        super().__init__(self._file, buffer_callback=self.views.append)

    def append_pickle(self, value: object) -> bytes:
        """Append a pickle of `value` to the earlier ones, and return them all."""
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not vars(value):
            with suppress(TypeError, RuntimeError):  # On a GPU, sparse, or with a gradient.
                array = value.numpy()
                if array.nbytes > _SHARED_TENSOR_BYTES and array.flags.forc:
                    return torch.from_numpy, (array,)
        module_name = _get_module_name(value)
        if module_name and module_name != "__main__":
            self.imports[module_name] = None
        return super().reducer_override(value)


class _SharedDataFinder(_RecordingPickler):
    """Collects the large values that a trainable refers to, without pickling their contents."""

    def __init__(self) -> None:
        super().__init__()
        self.large_values: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if not _is_large_container(value):
            return None
        self.large_values.append(value)
        return len(self.large_values)


class _SharedDataPickler(_RecordingPickler):
    """Raises `_UserCodeInDataError` for the user's code while `is_data_only` is set."""

    is_data_only = True

    def reducer_override(self, value: Any) -> Any:
        module_name = _get_module_name(value) or type(value).__module__
        if self.is_data_only and not _is_data_module(module_name):
            raise _UserCodeInDataError
        return super().reducer_override(value)


def build_trainable_source(run: Any, keywords: dict[str, Any] | None = None) -> TrainableSource:
    """Return `run`, a name, reference or callable, in a form that a worker can load.

    The worker passes `keywords` to the trainable after its config.

    Raises:
        TuneError: `run`, `keywords` or a registered environment cannot be pickled.
    """
    run = registry.resolve_trainable(run)
    if not callable(run) and not ((registry.environments or keywords) and isinstance(run, str)):
        return TrainableSource(run)
    reference = None
    trainable = run
    if not callable(run):  # Only the environments and `keywords` are pickled.
        reference = run
        trainable = None
    try:
        source = _pickle_contents((trainable, registry.environments, keywords))
    except Exception as error:
        subject = describe_object(run)
        if keywords:
            subject += " or its with_parameters"
        raise TuneError(
            f"{subject} cannot be sent to a trial's process: {error}. "
            "tunecli.diagnose_serialization(trainable) shows which variable is the cause"
        ) from error
    return replace(source, run=reference)


def _pickle_contents(contents: object) -> TrainableSource:
    finder = _SharedDataFinder()
    pickled = finder.append_pickle(contents)
    if not finder.large_values:
        return _build_source(finder, pickled, None)
    pickler = _SharedDataPickler()
    try:
        pickler.dump(finder.large_values)
    except _UserCodeInDataError:
        fallback = _RecordingPickler()
        return _build_source(fallback, fallback.append_pickle(contents), None)
    libraries = _DATA_LIBRARIES & {name.partition(".")[0] for name in pickler.imports}
    pickler.is_data_only = False
    return _build_source(pickler, pickler.append_pickle(contents), libraries)


def _build_source(
    pickler: _RecordingPickler, pickled: bytes, libraries: frozenset[str] | None
) -> TrainableSource:
    argv: tuple[str, ...] = ()
    if pickler.uses_main_module:
        argv = tuple(sys.argv)
    return TrainableSource(
        run=None,
        pickled=pickled,
        imports=tuple(pickler.imports),
        buffers=tuple(bytearray(view.raw()) for view in pickler.views),
        shared_data_libraries=libraries,
        argv=argv,
    )


def _is_large_container(value: Any) -> bool:
    """Return whether `value` consists of many objects. Text and numeric arrays load quickly."""
    if type(value) in _SCALAR_TYPES or not _is_data_module(type(value).__module__):
        return False
    try:
        is_long = len(value) >= _MIN_SHARED_LENGTH
    except Exception:
        return False
    return is_long and getattr(getattr(value, "dtype", None), "hasobject", True)


def _get_module_name(value: object) -> str | None:
    """Return the name of the module that is `value` or defines the class or function `value`."""
    if isinstance(value, ModuleType):
        return value.__name__
    if not callable(value):
        return None
    module_name = getattr(value, "__module__", None)
    if isinstance(module_name, str):
        return module_name
    return None


def _is_data_module(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _DATA_PACKAGES
