"""Reading the metrics that a script logs to MLflow. They still reach its tracking store."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

from . import connection


def install_hooks(client_module: Any) -> None:
    """Hook `MlflowClient` in `client_module`. `mlflow.log_metric` and autologging call it too."""
    connection.wrap_attribute(client_module.MlflowClient, "log_metric", _log_metric)
    connection.wrap_attribute(client_module.MlflowClient, "log_batch", _log_batch)


def _log_metric(log_metric: Any, *arguments: Any, **keywords: Any) -> Any:
    returned = log_metric(*arguments, **keywords)
    named = inspect.signature(log_metric).bind(*arguments, **keywords).arguments
    step = int(named.get("step") or 0)
    connection.send_metrics("log", "mlflow", {named["key"]: named["value"]}, step=step)
    return returned


def _log_batch(log_batch: Any, *arguments: Any, **keywords: Any) -> Any:
    returned = log_batch(*arguments, **keywords)
    named = inspect.signature(log_batch).bind(*arguments, **keywords).arguments
    for step, metrics in itertools.groupby(named.get("metrics", ()), lambda metric: metric.step):
        values = {metric.key: metric.value for metric in metrics}
        connection.send_metrics("log", "mlflow", values, step=int(step or 0))
    return returned
