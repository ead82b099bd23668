"""The peers are sockets of this process, and time is the watchdog's own count of its naps."""

import socket
from contextlib import closing
from multiprocessing.connection import Connection
from queue import SimpleQueue

import pytest

from octavo.core.system import channel as module
from octavo.core.system.channel import Channel, Deadline, Outbox

WAIT = 30


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.005)


@pytest.fixture
def pair():
    """A channel, the socket at its other end, and a queue of all that the channel hears."""
    ours, theirs = socket.socketpair()
    heard = SimpleQueue()
    with closing(Channel(ours)) as channel, theirs:
        channel.listen(heard.put, lambda cause: heard.put(("lost", cause)))
        yield channel, theirs, heard


def test_messages_arrive_whole_and_in_order_among_heartbeats(pair):
    _, theirs, heard = pair
    messages = [bytes([i]) * size for i, size in enumerate([1, 1 << 22, 3, 1 << 20])]
    with closing(Outbox([Channel(theirs)])) as outbox:
        for message in messages:
            outbox.put(message)
        assert [heard.get(timeout=WAIT) for _ in messages] == messages
    assert heard.get(timeout=WAIT) == ("lost", None)


def test_a_silent_peer_misses_the_deadline_for_life(pair):
    channel, _, heard = pair
    channel.expect(life=Deadline(0.02, "frozen"), progress=Deadline(1, "stalled"))
    assert heard.get(timeout=WAIT) == ("lost", "frozen")


def test_heartbeats_show_life_and_no_progress(pair):
    channel, theirs, heard = pair
    with closing(Channel(theirs)):
        channel.expect(life=Deadline(0.5, "frozen"), progress=Deadline(0.6, "stalled"))
        assert heard.get(timeout=WAIT) == ("lost", "stalled")


def test_closing_reaches_the_peer_and_is_no_loss(pair):
    channel, theirs, heard = pair
    channel.close()
    with Connection(theirs.detach()) as frames, pytest.raises(EOFError):
        while True:
            assert frames.recv_bytes() == b""
    assert heard.empty()
