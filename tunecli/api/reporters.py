"""Ray's progress reporters. They are accepted so that a program that creates one still runs."""

from typing import Any


class CLIReporter:
    """Selects the status table, which is also the default.

    The table chooses its own columns, so `run` and `Tuner` warn about any option.

    Args:
        **options: The options of Ray's class.
    """

    def __init__(self, **options: Any) -> None:
        self.option_names = list(options)

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        """Accept the column `metric`, titled `representation`, as the option `metric_columns`."""
        self.option_names.append("metric_columns")

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        """Accept the column `parameter`, titled `representation`, as `parameter_columns`."""
        self.option_names.append("parameter_columns")


class JupyterNotebookReporter(CLIReporter):
    """The same as `CLIReporter`: in a notebook, the status table updates in place."""
