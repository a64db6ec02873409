"""A spec's `command`, and the keys that apply only to it."""

import re
import shlex
from typing import Any

from tunecli.model.errors import format_name_suggestion
from tunecli.model.plan import READERS, Script
from tunecli.spec.diagnostics import Diagnostics
from tunecli.spec.trees import as_list

_SCRIPT_ONLY_KEYS = ("metrics_from", "bool_args", "resume_args")
_TRAINABLE_ONLY_KEYS = (
    *("checkpoint_freq", "checkpoint_at_end", "restore", "export_formats", "reuse_actors"),
    "with_parameters",
)
_RETENTION_KEYS = ("keep_checkpoints_num", "checkpoint_score_attr", "keep_checkpoints_of_best")
_SHELL_OPERATOR = r"&&?|\|[|&]?|;|[12&]?>>?(&[12])?|<"
_QUOTED_OR_ESCAPED = r"""\\.|"(?:\\.|[^"\\])*+"|'[^']*+'"""
_OPENING_CURLY_QUOTE = "(?<![^\\s=])[\u2018\u201c\u201e]"


def check_script_keys(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    """Add an error to `diagnostics` for each key that requires, or conflicts with, `command`."""
    if "command" not in spec:
        for key in _SCRIPT_ONLY_KEYS:
            if key in spec:
                message = f"{key} applies only to an experiment with a 'command'"
                diagnostics.add_error((key,), message)
        return
    for key in _TRAINABLE_ONLY_KEYS:
        if spec.get(key):
            diagnostics.add_error(
                (key,),
                f"{key} does not apply to a command\nA script runs in a new process for each "
                "trial, saves its files in {checkpoint_dir}, and resumes with resume_args.",
            )
    for key in _RETENTION_KEYS:
        if spec.get(key) and "resume_args" not in spec:
            diagnostics.add_error(
                (key,),
                f"{key} applies to a command only with resume_args\n"
                "Without them, the files in {checkpoint_dir} are not treated as checkpoints.",
            )


def build_script(spec: dict[str, Any], diagnostics: Diagnostics) -> Script:
    """Return the script that `spec` describes, and add its errors to `diagnostics`."""
    patterns = as_list(spec.get("metrics_from", []))
    reader = None
    if len(patterns) == 1 and patterns[0].strip().lower() in READERS:
        reader = patterns[0].strip().lower()
        patterns = []
    _check_metric_patterns(patterns, diagnostics)
    command = _split_arguments(spec, "command", diagnostics)
    if command and re.match(r"\w+=", command[0]):
        message = f"command runs without a shell: set {command[0]!r} in env_vars"
        diagnostics.add_error(("command",), message)
    resume_args = _split_arguments(spec, "resume_args", diagnostics)
    has_retention_key = any(spec.get(key) for key in _RETENTION_KEYS)
    may_pause = "scheduler" in spec or "search_alg" in spec
    return Script(
        command,
        tuple(patterns),
        spec.get("bool_args"),
        resume_args,
        reader,
        records_checkpoints=bool(resume_args) and (may_pause or has_retention_key),
        limits_checkpoints=has_retention_key,
        moves_checkpoints=bool(spec.get("keep_checkpoints_of_best")),
    )


def _check_metric_patterns(patterns: list[str], diagnostics: Diagnostics) -> None:
    unnamed_count = 0
    for index, pattern in enumerate(patterns):
        if pattern in READERS:
            message = f"metrics_from: {pattern} cannot be combined with another reader or a pattern"
            diagnostics.add_error(("metrics_from", index), message)
            return
        try:
            if not re.compile(pattern).groupindex:
                unnamed_count += 1
        except (re.error, OverflowError, RecursionError) as error:
            message = f"metrics_from is not a valid pattern: {error}"
            diagnostics.add_error(("metrics_from", index), message)
    if patterns and unnamed_count == len(patterns):
        diagnostics.add_error(
            ("metrics_from",),
            "metrics_from has no named group, so it would report nothing\n"
            "For example: 'loss=(?P<loss>\\S+)'. "
            f"The readers are {', '.join(READERS)}.{format_name_suggestion(patterns[0], READERS)}",
        )


def _split_arguments(spec: dict[str, Any], key: str, diagnostics: Diagnostics) -> tuple[str, ...]:
    value = spec.get(key, [])
    if not isinstance(value, str):
        return tuple(value)
    line = value.replace("\\\n", " ")
    try:
        arguments = shlex.split(line)
    except ValueError as error:
        diagnostics.add_error((key,), f"{key} cannot be split into arguments: {str(error).lower()}")
        return ()
    unquoted = re.sub(_QUOTED_OR_ESCAPED, "_", line)
    operators = [token for token in unquoted.split() if re.fullmatch(_SHELL_OPERATOR, token)]
    if operators:
        diagnostics.add_error(
            (key,),
            f"{key} runs without a shell, so {operators[0]!r} would be passed as an argument\n"
            "Put the pipeline in a script, or quote the operator if it is meant as an argument.",
        )
    if re.search(_OPENING_CURLY_QUOTE, unquoted):
        message = f"{key} has curly quotes, which do not group arguments\nUse straight quotes."
        diagnostics.add_error((key,), message)
    return tuple(arguments)
