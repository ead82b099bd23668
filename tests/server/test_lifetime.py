"""How the server starts and ends."""

import json
import re
import shutil
import signal
import socket
import sys
from urllib.request import urlopen

import openai
import psutil
import pytest

from octavo.cli import main
from tests.server.running import Server
from tests.waiting import wait_until

MESSAGES = [{"role": "user", "content": "Hi"}]


def stream(server, max_tokens):
    chunks = server.client.chat.completions.create(
        model="",
        messages=MESSAGES,
        max_tokens=max_tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    next(chunks)
    return chunks


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.extended
def test_sigterm_drains(talker, tmp_path, tokenizer):
    (tmp_path / "chat.jinja").write_text("\ufeff{{ messages[0].content }} {{ mood }}")
    config = tmp_path / "serve.yaml"
    settings = f"\ufeffport: 1\r\nshutdown-timeout: 3\r\nchat_template: {tmp_path}/chat.jinja\r\n"
    config.write_text(settings + f"model: {talker}\r\nserved-model-name: [a, b]\r\n")
    with Server(tmp_path / "log", "--config", config) as server:
        body = {"model": "b", "messages": MESSAGES, "chat_template_kwargs": {"mood": "there"}}
        assert server.json("/tokenize", body)["tokens"] == tokenizer.encode("Hi there")
        endless = stream(server, 32000)
        server.engine.suspend()
        short = server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 4, "stream": True})
        short = short.getresponse()
        for process in server.process, server.engine:  # As a service manager does.
            process.terminate()
        wait_until(lambda: "Shutting down" in server.log.read_text())
        server.engine.resume()
        assert json.loads(short.read().split(b"\n\n")[-3][6:])["choices"][0]["finish_reason"]
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(60) == 0
        assert has_ended(server.engine)
        assert "Traceback" not in server.log.read_text()


@pytest.mark.extended
def test_a_stalled_engine_is_replaced_and_a_lost_one_ends_the_server(talker, tmp_path):
    folder = shutil.copytree(talker, tmp_path / "model")
    with Server(tmp_path / "log", folder, "--step-timeout", 4, "--metrics-port", 0) as server:
        (apart,) = re.findall(r"metrics at http://(.*)/metrics", server.log.read_text())
        assert server.fetch("/metrics").status == 404
        server.metrics_page = lambda: urlopen(f"http://{apart}/metrics").read().decode()

        server.engine.suspend()
        early = server.send("/v1/completions", {"prompt": "Hi"})
        wait_until(lambda: server.fetch("/ready").status == 503)
        assert server.fetch("/health").status == 200 and has_ended(server.engine)
        late = server.send("/v1/completions", {"prompt": "Hi"})
        assert (early.getresponse().status, late.getresponse().status) == (200, 200)
        assert server.fetch("/ready").status == 200
        assert server.metric("engine_restarts_total") == 1

        chunks = stream(server, 32000)
        (folder / "model.safetensors").unlink()
        psutil.Process(server.process.pid).children()[0].kill()
        with pytest.raises(openai.APIError, match="3 restarts failed"):
            list(chunks)
        assert server.process.wait(60) == 1
        assert "Traceback" not in server.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a frozen engine cannot notice")
def test_even_a_frozen_engine_dies_with_the_server(talker, tmp_path):
    server = Server(tmp_path / "log", talker)
    try:
        (engine,) = wait_until(psutil.Process(server.process.pid).children)
        wait_until(lambda: "torch" in str(engine.memory_maps()))
        engine.suspend()
    finally:
        server.__exit__()
    wait_until(lambda: has_ended(engine))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ssl-keyfile", "key.pem"], "needs ssl_certfile"),
        (["--ssl-certfile", "missing.pem"], "a certificate and its key"),
        (["--config", "missing.yaml"], "cannot read missing.yaml"),
        (["--allowed-origins", "app.example"], "origins such as"),
        (["--api-key", ""], "api_key"),
        (["--api-key"], "api_key"),
        (["--api-key", "key", "org/model"], "name the model first"),
        (["--metrics-port", "1", "--port", "1"], "must differ"),
        ([], "choose another --host or --port"),
    ],
)
def test_bad_flags_fail_before_anything_loads(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as ended:
        main(["serve", "--port", str(taken.getsockname()[1]), *flags])
    assert cause in f"{ended.value} {capsys.readouterr().err}"
