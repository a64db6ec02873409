"""Ray's name for `tunecli.integration.lightning`."""

from tunecli.integration.lightning import TuneReportCallback, TuneReportCheckpointCallback

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]
