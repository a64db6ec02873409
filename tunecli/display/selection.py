"""Choosing how to display a run's progress."""

import os
import sys

from tunecli.display.progress import LineDisplay, QuietDisplay


def choose_display(quiet: bool, verbose: bool, can_redraw: bool = True) -> QuietDisplay:
    """Return a live table in a notebook or a terminal, and otherwise a display of plain lines.

    Args:
        quiet: Show only notes and failures.
        verbose: Also show every result.
        can_redraw: False if log records go to the terminal, where a redraw would erase them.
    """
    if quiet:
        return QuietDisplay()
    if _is_in_notebook():
        from tunecli.display.live import NotebookTable

        return NotebookTable(verbose)
    if can_redraw and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from tunecli.display.live import LiveTable

        return LiveTable(verbose)
    return LineDisplay(verbose)


def _is_in_notebook() -> bool:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and getattr(get_ipython(), "kernel", None) is not None
