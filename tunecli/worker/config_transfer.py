"""Transferring a `WorkerConfig`, whose array buffers may be gigabytes, without copying them."""

from msgspec.structs import replace

from tunecli.worker.channel import Channel
from tunecli.worker.protocol import WorkerConfig


def send_worker_config(channel: Channel, config: WorkerConfig) -> None:
    """Send `config` without its buffers on `channel`, then their sizes, then their raw bytes."""
    buffers = config.source.buffers
    channel.send(replace(config, source=replace(config.source, buffers=())))
    channel.send([len(buffer) for buffer in buffers])
    for buffer in buffers:
        channel.connection.sendall(buffer)


def receive_buffers(channel: Channel, config: WorkerConfig) -> WorkerConfig:
    """Return `config`, the message last received on `channel`, with the buffers that follow it."""
    buffers = tuple(bytearray(size) for size in channel.receive())
    for buffer in buffers:
        channel.receive_into(memoryview(buffer))
    return replace(config, source=replace(config.source, buffers=buffers))
