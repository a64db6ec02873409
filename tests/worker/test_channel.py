import socket

from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.commands import Note
from tunecli.model.events import Reported
from tunecli.worker.channel import Channel

TEXT = st.text(st.characters(), max_size=5) | st.integers(900, 3000).map("x".__mul__)
RESULTS = st.dictionaries(TEXT, TEXT | st.integers(-(2**70), 2**70), max_size=3)
MESSAGES = st.builds(Note, TEXT) | RESULTS.map(lambda result: Reported(0, 1.5, 1, result))


@given(st.lists(MESSAGES | st.none(), min_size=1, max_size=3))
def test_channel_delivers_messages_unchanged(messages):
    sender_socket, receiver_socket = socket.socketpair()
    with sender_socket, receiver_socket:
        for message in messages:
            Channel(sender_socket).send(message)
        reader = Channel(receiver_socket)
        assert [reader.receive(), *reader.receive_available()] == messages
