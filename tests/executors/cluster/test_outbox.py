"""When a node's messages are delivered, and in which order."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tunecli.executors.cluster import outbox as outbox_module
from tunecli.executors.cluster.outbox import Outbox
from tunecli.executors.cluster.transfer import MAX_BATCH_BYTES, CreateEntry, FileChunk
from tunecli.model.commands import Exited
from tunecli.model.events import Reported

RESULT = Reported(0, 0, 1, {"score": 1})
URGENT_MESSAGES = {
    "exit": Exited(0, 0, 1),
    "waiting result": Reported(0, 0, 1, {"score": 2}, waiting=True),
    "full batch": FileChunk("weights", bytes(MAX_BATCH_BYTES), 0, 0o600, 0),
}


def test_outbox_delivers_single_result_after_delay():
    outbox = Outbox()
    outbox.put_message(7, RESULT)
    assert outbox.take_batch() == [(7, RESULT)]


@pytest.mark.parametrize("urgent_message", URGENT_MESSAGES.values(), ids=URGENT_MESSAGES)
def test_outbox_delivers_delayed_messages_with_urgent_one(urgent_message, monkeypatch):
    monkeypatch.setattr(outbox_module, "_BATCH_DELAY_S", 3600)
    outbox = Outbox()
    messages = [RESULT, CreateEntry("directory"), RESULT, urgent_message]
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(outbox.take_batch)
        for message in messages:
            outbox.put_message(7, message)
        try:
            assert [message for _, message in batch.result(30)] == messages
        finally:
            outbox.close()


def test_outbox_raises_error_after_earlier_messages():
    outbox = Outbox()
    outbox.put_message(7, RESULT)
    outbox.close(OSError("disk is full"))
    assert outbox.take_batch() == [(7, RESULT)]
    with pytest.raises(OSError, match="disk is full"):
        outbox.take_batch()
