"""Reading the scalars that a `SummaryWriter` of PyTorch, tensorboardX or TensorBoard writes."""

from __future__ import annotations

from typing import Any

from . import connection

_reader = "tensorboard"


def install_hooks(event_file_writer: Any) -> None:
    """Hook the writer class of the module `event_file_writer`. Its files are flushed too rarely."""
    connection.wrap_attribute(event_file_writer.EventFileWriter, "add_event", _add_event)


def forward_to_reader(reader: str) -> None:
    """Send later scalars as those of `reader`, a library that mirrors TensorBoard."""
    global _reader
    if connection.is_reader_enabled(reader):
        _reader = reader


def _add_event(add_event: Any, writer: Any, event: Any) -> None:
    if connection.is_reader_enabled(_reader):
        if event.file_version:  # A new file, which the worker must not read a second time.
            connection.send_request("writer")
        connection.send_metrics("log", _reader, extract_scalars(event), step=event.step)
    add_event(writer, event)


def extract_scalars(event: Any) -> dict[str, float]:
    """Return the scalars in the `Event` message `event`, by tag."""
    values = {}
    for value in event.summary.value:
        if value.HasField("simple_value"):
            values[value.tag] = _shorten_float32(value.simple_value)
        elif value.metadata.plugin_data.plugin_name == "scalars":
            from tensorboard.util.tensor_util import make_ndarray

            values[value.tag] = _shorten_float32(make_ndarray(value.tensor).item())
    return values


def _shorten_float32(number: float) -> float:
    """Return 0.9 for 0.89999998, which would otherwise miss a stop rule of 0.9."""
    import numpy

    return float(str(numpy.float32(number)))
