"""The messages between the runner, the fork server and workers, except events and directives."""

import pickle
from typing import Any

from msgspec import Struct

from tunecli.model.commands import Failure, RestorePoint
from tunecli.model.plan import Script, TrainableCapabilities, TrialSettings
from tunecli.model.stopping import Threshold

#: tunecli fills these in, so they are not redacted when `env_vars` passes on a host's address.
_AUTOMATIC_TEXT_FIELDS = frozenset({"date", "trial_id", "hostname", "node_ip"})


class SharedParameters:
    """Holds a spec's `with_parameters`, and in the runner also the values computed so far.

    Args:
        loaders: By keyword, a function without parameters or a reference to one.
    """

    def __init__(self, loaders: dict[str, Any]) -> None:
        self.loaders = loaders
        self.values: dict[str, Any] = {}

    def get_references(self) -> dict[str, str]:
        """Return the loaders that are `file.py:name` or `module:name` references."""
        return {name: loader for name, loader in self.loaders.items() if isinstance(loader, str)}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedParameters, (self.get_references(),)  # `TrainableSource` has the values.

    def __repr__(self) -> str:
        return repr(self.loaders)


class Job(Struct, frozen=True, kw_only=True):
    """The settings that are the same for all trials of one experiment."""

    name: str
    spec_dir: str
    #: Absolute; None for the default.
    working_dir: str | None = None
    #: The files in the trial directory for standard output and standard error.
    log_files: tuple[str, str]
    #: With `${NAME}` expanded. Never store or display these.
    env_vars: dict[str, str] = {}
    #: Each encoding of a value that `env_vars` took from the runner's environment, longest first,
    #: with the name of its variable.
    secrets: dict[str, str] = {}
    start_method: str = "auto"
    reuse_actors: bool = False
    #: Whether the local executor may keep the process of a paused trial.
    keeps_paused_processes: bool = False
    has_objective: bool = False
    #: The objectives and the keys of `pass_criteria`: a non-numeric value fails the trial.
    numeric_keys: tuple[str, ...] = ()
    #: The mode of each objective. The objectives' keys are the first of `numeric_keys`.
    modes: tuple[str, ...] = ()
    has_scheduler: bool = False
    shared_parameters: SharedParameters | None = None
    #: The module search path of the program that called the Python API.
    python_path: tuple[str, ...] = ()
    #: The `multiprocessing` start method that the calling program has set.
    multiprocessing_start_method: str | None = None
    #: If false, a cluster's nodes put their checkpoints in `upload_dir` and not on the runner.
    sync_to_driver: bool = True
    #: It may hold credentials.
    upload_dir: str | None = None

    def redact_text(self, text: str) -> str:
        """Return `text` with each secret replaced by `${NAME}`."""
        for value, name in self.secrets.items():
            text = text.replace(value, f"${{{name}}}")
        return text

    def redact_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """Return the JSON-compatible `result` with the strings that the trial reported redacted."""
        if not self.secrets:
            return result
        redacted_result = dict(result)
        for key in result.keys() - _AUTOMATIC_TEXT_FIELDS:
            redacted_result[key] = self._redact_value(result[key])
        return redacted_result

    def _redact_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, list):
            return [self._redact_value(item) for item in value]
        if isinstance(value, dict):
            return {key: self._redact_value(item) for key, item in value.items()}
        return value


class TrainableSource(Struct, frozen=True):
    """A trainable, in a form that another process can load."""

    #: A `file.py:name` or `module:name` reference, a script, or None if it is in `pickled`.
    run: str | Script | None
    #: The function or class, if any, the registered environments and `with_parameters`.
    pickled: bytes | None = None
    #: The modules that unpickling will import.
    imports: tuple[str, ...] = ()
    #: The contents of the arrays in `pickled`. A forked trial uses them without a copy.
    buffers: tuple[bytearray, ...] = ()
    #: If `pickled` starts with a pickle of data that trials share, the libraries that it imports.
    shared_data_libraries: frozenset[str] | None = None
    #: `sys.argv` of the calling program, if the trainable uses definitions from its `__main__`.
    argv: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return hash((self.run, self.pickled))


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """The configuration of a fork server and its workers."""

    job: Job
    source: TrainableSource
    #: Variables to set before any library is imported.
    environment: dict[str, str]
    #: The user's directories, for the front of `sys.path`.
    search_path: list[str]
    #: The modules to preload, in import order.
    libraries: tuple[str, ...]
    user_packages: frozenset[str]
    user_files: tuple[str, ...]
    #: The directory from which `snapshot_loader` reads the source snapshot.
    snapshot_directory: str | None = None
    #: Those of `user_files` that run set-up when they are imported.
    files_with_setup: frozenset[str] = frozenset()
    #: Whether workers report the libraries that they import, for the fork server to preload.
    records_imports: bool
    #: Whether workers are new interpreters instead of forks.
    uses_spawn: bool
    assigns_gpus: bool
    #: Whether the user's code names the checkpoint API. See `checkpoint_detection`.
    mentions_checkpoints: bool


class Assignment(Struct, frozen=True, kw_only=True):
    """One attempt at one trial."""

    #: Set by the executor, since one fork server may serve several experiments.
    experiment: str = ""
    trial: int
    attempt: int
    name: str
    seed: int
    repeat: int = 0
    trial_dir: str
    #: Pickled, unless it is flat: loading it may run the user's modules, which must see the
    #: trial's environment and working directory.
    config: bytes | dict[str, Any]
    #: For an Optuna objective, the values that `DefineByRunSearch` proposes.
    proposals: dict[str, Any] | None = None
    #: Without `run` and stop functions.
    settings: TrialSettings
    #: The trial waits for a directive after a result that meets any of these.
    wait_at: tuple[Threshold, ...] = ()
    #: Checkpoints to try, in order. Their trial directories are siblings of `trial_dir`.
    restore: tuple[RestorePoint, ...] = ()
    #: Whether to start at iteration 1, instead of failing, if all of `restore` are damaged.
    may_restart_from_scratch: bool = False
    #: The comma-separated ids of the trial's GPUs, or None to keep the inherited selection.
    visible_devices: str | None = None
    #: The variables that assign `visible_devices`. The machine that runs the trial sets them.
    gpu_variables: dict[str, str] = {}
    node_ip: str = "127.0.0.1"
    #: Whether the worker may answer a pause with `Suspended` instead of exiting.
    may_suspend: bool = False

    def load_config(self) -> dict[Any, Any]:
        """Return the trial's config, unpickled if necessary."""
        if isinstance(self.config, dict):
            return self.config
        config: dict[Any, Any] = pickle.loads(self.config)
        return config


class Probe(Struct, frozen=True):
    """A request to load the trainable and check it against the spec, without running a trial."""

    #: A pickled `SpecReview`.
    review: bytes
    #: An empty directory that substitutes for a trial directory.
    scratch_dir: str


class Inspection(Struct, frozen=True):
    """The reply to a `Probe`."""

    capabilities: TrainableCapabilities
    notes: tuple[str, ...] = ()


class AttemptResult(Struct, frozen=True):
    """A worker's last message for an attempt or a probe. A worker that sent none has crashed."""

    failure: Failure | None = None
    #: The trial must start again to load another trial's checkpoint.
    needs_restart: bool = False
    #: The process waits for another assignment (`reuse_actors`).
    is_reusable: bool = False
    #: The cause of the failure is in the trial's logs, if anywhere.
    has_cause_in_logs: bool = False


class Suspended(Struct, frozen=True):
    """From a paused worker, instead of `AttemptResult`: it waits for its trial's next attempt.

    It accepts that `Assignment` with a `Restored` event, and rejects it by exiting.
    """

    peak_memory_bytes: int


class StartWorkers(Struct, frozen=True):
    """To the fork server: start `count` workers, and reply with `WorkersForked`."""

    count: int


class HoldLock(Struct, frozen=True):
    """To the fork server: keep the attached lock descriptor open until every worker has exited."""


class WorkersForked(Struct, frozen=True):
    """From the fork server: new workers, whose sockets are attached to the message."""

    pids: list[int]


class WorkersReaped(Struct, frozen=True):
    """From the fork server: workers that have exited, as have all their descendants."""

    #: By pid. A negative code is a signal number.
    exit_codes: dict[int, int]


class LibrariesImported(Struct, frozen=True):
    """From a worker, for the fork server: libraries that were not preloaded, in import order."""

    modules: tuple[str, ...]
