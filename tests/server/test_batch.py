import json
import signal
import threading

import pytest

from octavo.cli import main
from tests.server.running import wait_until

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}


def line(custom_id, body=CHAT, url="/v1/chat/completions"):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


@pytest.fixture
def run(talker, tmp_path):
    def run(lines, *flags):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
        options = ["--model", str(talker), "--dtype", "float32", *flags]
        main(["run-batch", "-i", str(source), "-o", str(target), *options])
        return [json.loads(result) for result in target.read_text().splitlines()]

    return run


def test_a_bad_line_fails_alone(run, server):
    results = run(
        [
            line("chat"),
            "",
            '{"custom_id": "torn',
            line("chat"),
            line("hot", CHAT | {"temperature": -1}),
            line("lost", url="/v1/images"),
            line("streamed", CHAT | {"stream": True}),
            line("text", {"prompt": "Hi"}, "/v1/completions"),
        ]
    )
    errors = {
        r["error"]["line"]: (r["custom_id"], r["error"]["param"]) for r in results if r["error"]
    }
    assert errors == {
        3: (None, None),
        4: ("chat", "custom_id"),
        5: ("hot", "temperature"),
        6: ("lost", "url"),
        7: ("streamed", "stream"),
    }
    good = {r["custom_id"]: r["response"]["body"] for r in results if not r["error"]}
    assert good.keys() == {"chat", "text"}
    assert good["chat"]["choices"] == server.json("/v1/chat/completions", CHAT)["choices"]


def test_resuming_runs_only_what_has_not_succeeded(run, tmp_path):
    kept = {"custom_id": "a", "response": "from before", "error": None}
    failed = {"custom_id": "b", "error": {"line": 2}}
    (tmp_path / "out.jsonl").write_text(f'{json.dumps(kept)}\n{json.dumps(failed)}\n{{"id": "ba')
    first, *others = run([line("a"), line("b"), line("c")], "--resume")
    assert first == kept
    assert sorted((r["custom_id"], r["error"]) for r in others) == [("b", None), ("c", None)]


def test_an_interruption_keeps_the_finished_lines(run, tmp_path):
    def interrupt():
        wait_until(lambda: output.exists() and output.read_text())
        signal.raise_signal(signal.SIGINT)

    output = tmp_path / "out.jsonl"
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(SystemExit, match="130"):
        run([line("endless", CHAT | {"max_tokens": 32000, "ignore_eos": True}), line("short")])
    assert json.loads(output.read_text())["custom_id"] == "short"


def test_the_input_is_never_overwritten(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(line("a"))
    with pytest.raises(SystemExit, match="overwrite"):
        main(["run-batch", "-i", str(path), "-o", str(path)])
    assert path.read_text() == line("a")
