"""The environment variables that describe a trial to a script, and `report` inside a script."""

import os
import sys
from typing import Any

from tunecli.model import json_lines
from tunecli.model.file_names import SCRIPT_CHECKPOINTS, SCRIPT_CONFIG
from tunecli.store.paths import write_all
from tunecli.trainable.context import TrialContext

#: Starts a reported result, even in the middle of a line. It is RFC 7464's record separator.
RESULT_PREFIX = "\x1e"

_CONTEXT_FIELDS = ("trial_dir", "trial_id", "trial_name", "experiment_name", "spec_dir", "node_ip")


def get_placeholders(context: TrialContext) -> dict[str, str]:
    """Return the values of a command's placeholders, such as `{trial_dir}`, for `context`."""
    return {
        "config_file": os.path.join(context.trial_dir, SCRIPT_CONFIG),
        "checkpoint_dir": os.path.join(context.trial_dir, SCRIPT_CHECKPOINTS),
        "trial_dir": context.trial_dir,
        "spec_dir": context.spec_dir,
        "seed": str(context.seed),
        "repeat": str(context.repeat),
    }


def get_environment_variables(context: TrialContext) -> dict[str, str]:
    """Return the `TUNE_*` variables from which `get_inherited_context` rebuilds `context`."""
    values = {name: getattr(context, name) for name in _CONTEXT_FIELDS} | get_placeholders(context)
    values["resources"] = json_lines.dumps(context.resources).decode()
    return {f"TUNE_{name.upper()}": value for name, value in values.items()}


def get_inherited_context() -> TrialContext | None:
    """Return the trial's context if this process is a trial's script or descends from one."""
    try:
        return TrialContext(
            seed=int(os.environ["TUNE_SEED"]),
            repeat=int(os.environ.get("TUNE_REPEAT", 0)),
            resources=json_lines.loads(os.environb[b"TUNE_RESOURCES"]),
            **{name: os.environ[f"TUNE_{name.upper()}"] for name in _CONTEXT_FIELDS},  # type: ignore[arg-type]
        )
    except KeyError:
        return None


def send_result(metrics: dict[str, Any]) -> None:
    """Write `metrics` to the script's standard output, where the worker reads them."""
    # `sys.stdout` is bypassed, because it may be redirected or wrapped by a logger.
    if sys.__stdout__ and not sys.__stdout__.closed:
        sys.__stdout__.flush()
    write_all(1, RESULT_PREFIX.encode() + json_lines.dumps(metrics) + b"\n")
