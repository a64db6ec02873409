"""Locating and opening an MLflow tracking store, and classifying its errors."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

_DATABASE_DIALECTS = ("sqlite", "postgresql", "mysql", "mssql")
_CONNECT_TIMEOUT_S = 15
_RETRYABLE_HTTP_STATUSES = frozenset({408, 409, 429, 499, 500, 502, 503, 504})
_RETRYABLE_SQLITE_CODES = frozenset(
    {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}
)
_SUPPRESS_LINKS_VARIABLE = "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"
_environment_lock = threading.Lock()


def resolve_tracking_uri(tracking_uri: str | os.PathLike[str] | None, base_directory: str) -> str:
    """Return `tracking_uri` with a relative path resolved against `base_directory`.

    None stands for the URI that MLflow is configured with, or else for MLflow's default.
    """
    mlflow = import_module("mlflow")
    if not tracking_uri and mlflow.is_tracking_uri_set():
        tracking_uri = mlflow.get_tracking_uri()
    if not tracking_uri:
        has_file_store = any(Path(base_directory).glob("mlruns/[0-9]*/meta.yaml"))
        tracking_uri = "mlruns" if has_file_store else "sqlite:///mlflow.db"
    uri = os.fspath(tracking_uri)
    path = get_local_path(uri)
    if path is None or os.path.isabs(path):
        return uri
    path = os.path.abspath(os.path.join(base_directory, path))
    if _get_dialect(uri) != "sqlite":
        return Path(path).as_uri()
    return str(import_module("sqlalchemy").make_url(uri).set(database=path))


def get_local_path(uri: str) -> str | None:
    """Return the path of the SQLite file or file store at `uri`, or None for another store."""
    parts = urlsplit(uri)
    if not parts.scheme:
        return None if uri.startswith("databricks") else uri
    if parts.scheme == "file":
        return unquote(parts.path)
    if _get_dialect(uri) == "sqlite":
        database = import_module("sqlalchemy").make_url(uri).database
        if database and database != ":memory:":
            return str(database)
    return None


def open_experiment(
    tracking_uri: str, name: str, base_directory: str, registry_uri: str | None = None
) -> tuple[Any, str]:
    """Return a client for `tracking_uri` and the id of the experiment `name`, creating both.

    A database keeps the artifacts of a new experiment in `base_directory`/mlruns.
    """
    artifact_location = None
    if _get_dialect(tracking_uri) in _DATABASE_DIALECTS and not Path(base_directory).samefile("."):
        artifact_location = Path(base_directory, "mlruns", "artifacts").absolute().as_uri()
    with _lock_local_store(tracking_uri):
        client = import_module("mlflow").MlflowClient(tracking_uri, registry_uri)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return client, str(client.create_experiment(name, artifact_location))
            except Exception:  # Another client of the server may have just created it.
                experiment = client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        return client, str(experiment.experiment_id)


def check_reachable(uri: str) -> None:
    """Raise if no server answers at `uri`. MLflow's client would retry for minutes first."""
    if uri.startswith(("http://", "https://")):
        requests = import_module("requests")
        with suppress(requests.exceptions.SSLError):  # Only the client has the TLS settings.
            requests.head(uri, timeout=_CONNECT_TIMEOUT_S)


def terminate_run(client: Any, run_id: str, status: str, end_time_s: float) -> None:
    """Set the final `status` of `run_id`, without the link that MLflow prints to stdout."""
    with _environment_lock:
        previous_value = os.environ.get(_SUPPRESS_LINKS_VARIABLE)
        os.environ[_SUPPRESS_LINKS_VARIABLE] = "true"
        try:
            client.set_terminated(run_id, status, int(end_time_s * 1000))
        finally:
            if previous_value is None:
                del os.environ[_SUPPRESS_LINKS_VARIABLE]
            else:
                os.environ[_SUPPRESS_LINKS_VARIABLE] = previous_value


def is_transient_error(error: BaseException) -> bool:
    """Return whether the call that raised `error` may succeed later with the same settings."""
    causes = list(_iterate_causes(error))
    for cause in causes:
        if isinstance(cause, sqlite3.Error):
            primary_code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
            return primary_code in _RETRYABLE_SQLITE_CODES
        if type(cause).__name__ == "OperationalError" and not isinstance(
            getattr(cause, "orig", None), sqlite3.Error
        ):
            return True  # DB-API's class for a lost connection to a database server.
        # `requests` raises a ValueError that is also an OSError for a malformed URL.
        if isinstance(cause, OSError):
            return not isinstance(cause, PermissionError | ValueError)
    exceptions = import_module("mlflow.exceptions")
    if not isinstance(error, exceptions.MlflowException):
        return False
    # Errors that the client raises itself, such as a schema mismatch, also default to status 500.
    is_response = isinstance(error, exceptions.RestException) or "API request" in str(error)
    return is_response and error.get_http_status_code() in _RETRYABLE_HTTP_STATUSES


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _get_dialect(uri: str) -> str:
    return urlsplit(uri).scheme.partition("+")[0]


@contextmanager
def _lock_local_store(uri: str) -> Iterator[None]:
    """MLflow creates a store's tables without a lock, so concurrent trials would corrupt them."""
    path = get_local_path(uri)
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path is None or not os.access(Path(path).parent, os.W_OK):
        yield
        return
    store_path = Path(path)
    with store_path.with_name(f".{store_path.name}.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield
