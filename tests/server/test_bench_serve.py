import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from octavo.cli import main
from octavo.cli.bench.load import RequestTrace
from octavo.cli.bench.report import summarize
from tests.server.running import KEY


def bench(url, folder, flags):
    saved = folder / "figures.json"
    main(["bench", "serve", "--base-url", url, "--output-json", str(saved), *flags.split()])
    return json.loads(saved.read_text())


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_against_our_server(server, tmp_path, capsys, backend):
    flags = f"--backend {backend} --api-key {KEY} --num-prompts 5 --request-rate 200 "
    flags += f"--random-input-len 30 --random-output-len 7 --plot {tmp_path}/plot.svg"
    before = server.metric("prompt_tokens_total")
    figures = bench(server.url, tmp_path, flags)
    assert (figures["completed"], figures["total_output_tokens"]) == (5, 35)
    assert figures["total_input_tokens"] == server.metric("prompt_tokens_total") - before
    assert backend == "openai-chat" or figures["total_input_tokens"] == 150
    assert "time to first token" in capsys.readouterr().out
    assert "time to first token" in (tmp_path / "plot.svg").read_text()


class Tgi(BaseHTTPRequestHandler):
    """Streams as TGI documents it, and breaks off if the prompt says so."""

    def do_POST(self):
        assert self.path == "/generate_stream"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        count = body["parameters"]["max_new_tokens"]
        token = {"token": {"id": 1, "text": "a"}, "generated_text": None, "details": None}
        last = token | {"generated_text": "a" * count, "details": {"generated_tokens": count}}
        self.send_response(200)
        self.end_headers()
        for event in [token] * (count - 1) + [last] * (body["inputs"] != "break"):
            self.wfile.write(f":\n\ndata:{json.dumps(event)}\n\n".encode())


def test_against_tgi_and_a_stream_that_breaks_off(tmp_path):
    dataset = tmp_path / "prompts.jsonl"
    dataset.write_text('\ufeff{"prompt": "a", "output_tokens": 4}\r\n\r\n{"prompt": "break"}')
    with ThreadingHTTPServer(("127.0.0.1", 0), Tgi) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{mock.server_port}"
        with pytest.raises(SystemExit, match=r"1 failed: .*ended before"):
            bench(url, tmp_path, f"--backend tgi --dataset-path {dataset}")
        mock.shutdown()
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (1, 1, 4)


def test_figures():
    good = RequestTrace(sent=1, chunks=[1.5, 1.6, 1.9], ended=1.9, input_tokens=3, output_tokens=5)
    figures = summarize(
        [good, RequestTrace(sent=0, chunks=[0.1], ended=2, output_tokens=1, error="cut")]
    )
    expected = {"mean_ttft_ms": 500, "mean_tpot_ms": 100, "median_itl_ms": 200, "p99_e2el_ms": 900}
    expected |= {"output_throughput": 2.5, "total_token_throughput": 4}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
