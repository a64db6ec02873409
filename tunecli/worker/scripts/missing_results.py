"""Explaining why a script has ended without a result, from the end of its output."""

from collections.abc import Callable

from tunecli.model.errors import format_name_suggestion
from tunecli.model.plan import Script
from tunecli.model.serialization import escape_control_characters
from tunecli.worker.scripts.lines import VisibleLineSplitter
from tunecli.worker.scripts.text_metrics import parse_named_values

_MAX_LINES = 3
_MAX_LINE_LENGTH = 160
_MAX_KEYS = 20


def describe_missing_results(
    script: Script,
    metric: str,
    output_tail: bytes,
    logged_keys: dict[str, set[str]],
    redact: Callable[[str], str],
) -> str:
    """Return the failure reason, with the setting that would read what the script did report.

    Args:
        script: The command, with its `metrics_from`.
        metric: The spec's first metric.
        output_tail: The end of the script's standard output and standard error.
        logged_keys: By reader, the names of the values that the script logged.
        redact: Removes secrets from text.
    """
    parts = ["ended without a result"]
    if script.metrics_from:
        parts[0] += ": no line of its output matched metrics_from"
    for reader, keys in logged_keys.items():
        names = sorted(keys)
        parts.append(f"Through {reader} it logged {', '.join(names[:_MAX_KEYS])}, not {metric!r}")
        suggestion = format_name_suggestion(metric, names).strip()
        if suggestion:
            parts.append(suggestion)
    if script.reader and not logged_keys:
        parts.append(f"It logged nothing through {script.reader}")
    if script.reader != "text":
        parts += _describe_printed_lines(output_tail, metric, redact)
    if len(parts) == 1 and not script.metrics_from:
        parts.append(
            "Print a JSON object on a line of standard output, set metrics_from, "
            "or call tunecli.report"
        )
    return escape_control_characters(redact(". ".join(parts).replace("?.", "?")))


def _describe_printed_lines(output: bytes, metric: str, redact: Callable[[str], str]) -> list[str]:
    all_lines = [redact(line).strip() for line in VisibleLineSplitter().split_chunk(output + b"\n")]
    lines = [line for line in all_lines if metric in parse_named_values(line)]
    setting = "Set metrics_from: text"
    if not lines:
        lines = [line for line in all_lines if metric in line and any(map(str.isdigit, line))]
        setting = f"Set metrics_from to a pattern such as '{metric} +(?P<{metric}>\\S+)'"
    if not lines:
        lines = [line for line in all_lines if parse_named_values(line)]
        names = parse_named_values(lines[-1]) if lines else {}
        setting = f"Set metrics_from: text, and metric to one of {', '.join([*names][:_MAX_KEYS])}"
    if not lines:
        return []
    quoted_lines = [f'"{line[-_MAX_LINE_LENGTH:]}"' for line in lines[-_MAX_LINES:]]
    return [f"It printed {', '.join(quoted_lines)}", setting]
