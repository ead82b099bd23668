"""A step that takes long over an image, and says so, is not taken for a stalled one."""

import socket
import threading
import time
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec import msgpack

from octavo import SamplingParams
from octavo.core.step import ExecutorFailed
from octavo.core.system import progress
from octavo.core.system.channel import Channel
from octavo.executor import wire, worker_group
from octavo.frontend.client.engine_loop import Inbox, run_engine
from tests.tiny_media import picture, with_images


def test_an_engine_reports_after_each_block_of_a_tower(make_llm, tiny_llava, monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0)
    llm = make_llm(tiny_llava, skip_tokenizer_init=False)
    prompt, inbox, reports = with_images("<image>?", picture(0)), Inbox(), []
    inbox.put(llm.requests.prepare("a", prompt, SamplingParams(max_tokens=1)).request)

    def report(each):
        reports.append(len(each.deltas))
        if each.deltas:
            inbox.put(None)

    with mock.patch.object(llm._engine, "close"):
        run_engine(llm._engine, inbox, report)
    assert reports == [0, 0, 1]  # LLaVA runs two of the three.


def test_a_driver_waits_for_as_long_as_a_rank_gets_on(monkeypatch):
    for module in worker_group, progress:
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.01)
    ours, theirs = socket.socketpair()
    launcher = mock.Mock(sockets=[ours], placements=[SimpleNamespace(host="here")])
    group, rank, heard = worker_group.WorkerGroup(launcher, 60), Channel(theirs), mock.Mock()

    def encode():
        for _ in range(24):
            time.sleep(0.025)
            rank.send(msgpack.encode(wire.Reply(progress=True)))
        rank.send(msgpack.encode(wire.Reply(command_id=1)))

    threading.Thread(target=encode).start()
    with closing(group), closing(rank), progress.reporting_progress(heard):
        assert group.replies(1, 0.3, "finish a step")
        assert heard.called
        with pytest.raises(ExecutorFailed, match="did not finish a step"):
            group.replies(2, 0.05, "finish a step")
