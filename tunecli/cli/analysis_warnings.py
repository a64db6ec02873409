"""Printing the warnings of the analysis package as plain lines."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click


@contextmanager
def print_warnings_at_end() -> Iterator[None]:
    """Collect the block's warnings, and print each distinct one after it."""
    from tunecli.analysis.records import AnalysisWarning

    with warnings.catch_warnings(record=True, action="always", category=AnalysisWarning) as caught:
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        click.echo(f"Warning: {message}", err=True)
