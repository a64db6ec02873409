"""The output of `tunecli diff`."""

import json
from collections.abc import Sequence
from typing import Any

from tunecli.analysis.differences import Differences, ValueDifferences
from tunecli.display.tables import escape_markdown, print_table
from tunecli.model.keys import ABSENT
from tunecli.model.serialization import escape_control_characters, format_value

_ABSENT_TEXT = "(absent)"


def print_differences(differences: Differences, output_format: str) -> None:
    """Print `differences` in `output_format`, which is `table`, `markdown` or `csv`."""
    sections = {
        "config": differences.config,
        "results": differences.results,
        "packages": differences.packages,
    }
    if output_format == "csv":
        rows = [
            [name, key, *(None if value is ABSENT else value for value in pair)]
            for name, values in sections.items()
            for key, pair in values.items()
        ]
        rows += [["source", path, None, diff] for path, diff in differences.source.items()]
        print_table(["section", "key", "a", "b"], rows, "csv")
        return
    for side, path in zip("ab", differences.paths, strict=True):
        _print_text(f"{side}: {path}", output_format)
    for name, values in sections.items():
        if values:
            print()
            print_value_differences(values, [name, "a", "b"], output_format)
    for path, diff in differences.source.items():
        print()
        if diff is None:
            _print_text(f"{path} differs, but may hold a secret and is not stored", output_format)
        elif not diff:
            _print_text(f"{path} differs only in its line ends, or is empty", output_format)
        else:
            _print_diff(diff, output_format)
    equal_names = [name for name in ("config", "results") if not sections[name]]
    if not differences.notes:
        equal_names += [name for name in ("source", "packages") if not getattr(differences, name)]
    if equal_names:
        print(f"\nNo difference in: {', '.join(equal_names)}")


def print_value_differences(
    values: ValueDifferences, headers: Sequence[str], output_format: str
) -> None:
    """Print `values` under the three `headers`, with enough digits to tell each pair apart."""
    rows = [[key, *_format_pair(pair)] for key, pair in values.items()]
    print_table(headers, rows, output_format)


def _format_pair(pair: tuple[Any, Any]) -> list[str]:
    texts = [_ABSENT_TEXT if value is ABSENT else format_value(value) for value in pair]
    if texts[0] == texts[1] and ABSENT not in pair:
        return [json.dumps(value, ensure_ascii=False) for value in pair]
    return texts


def _print_text(text: str, output_format: str) -> None:
    text = escape_control_characters(text)
    if output_format == "markdown":
        text = f"- {escape_markdown(text)}"
    print(text)


def _print_diff(diff: str, output_format: str) -> None:
    indentation = "    " if output_format == "markdown" else ""
    for line in diff.split("\n"):
        print(indentation + escape_control_characters(line.expandtabs(4)))
