import json
import signal
import threading
from pathlib import Path

import pytest

from octavo.cli import main
from octavo.cli.results_file import ResultsFile
from tests.waiting import wait_until

EARLIER = Path(__file__).with_name("fixtures").joinpath("results-v1.jsonl").read_bytes()
"""Written when a 400 filled both `response` and `error`. Only its last line, "a", succeeded."""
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
            line(
                "items", {"input": "Hi", "max_output_tokens": 3, "temperature": 0}, "/v1/responses"
            ),
        ]
    )
    errors = {
        r["error"]["line"]: (r["custom_id"], r["error"]["param"], r["response"])
        for r in results
        if r["error"]
    }
    assert errors == {
        3: (None, None, None),
        4: ("chat", "custom_id", None),
        6: ("lost", "url", None),
    }
    responses = {r["custom_id"]: r["response"] for r in results if not r["error"]}
    statuses = {name: response["status_code"] for name, response in responses.items()}
    assert statuses == {"chat": 200, "text": 200, "items": 200, "hot": 400, "streamed": 400}
    assert responses["hot"]["body"]["error"]["param"] == "temperature"
    expected = server.json("/v1/chat/completions", CHAT)["choices"]
    assert responses["chat"]["body"]["choices"] == expected
    (part,) = responses["items"]["body"]["output"][0]["content"]
    assert part["text"] == expected[0]["message"]["content"]


def test_a_run_that_fails_altogether_says_so_and_keeps_earlier_results(run, tmp_path):
    (tmp_path / "out.jsonl.1").write_text("the oldest")
    (output := tmp_path / "out.jsonl").write_bytes(EARLIER)
    output.chmod(0o600)
    with pytest.raises(SystemExit, match=r"0 succeeded, 1 failed; .*line 1: temperature"):
        run([line("hot", CHAT | {"temperature": -1})])
    assert json.loads(output.read_text())["custom_id"] == "hot"
    assert output.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "out.jsonl.1").read_text() == "the oldest"
    assert (tmp_path / "out.jsonl.2").read_bytes() == EARLIER


def test_resuming_runs_only_what_has_not_succeeded(run, tmp_path):
    refused = {"custom_id": "c", "response": {"status_code": 400}, "error": None}
    (real := tmp_path / "real").write_bytes(EARLIER + json.dumps(refused).encode() + b'\n{"id":"ba')
    (link := tmp_path / "out.jsonl").symlink_to(real)
    first, *others = run([line("a"), line("b"), line("c")], "--resume")
    assert first == json.loads(EARLIER.splitlines()[-1]) and link.readlink() == real
    statuses = sorted((r["custom_id"], r["response"]["status_code"]) for r in others)
    assert statuses == [("b", 200), ("c", 200)]


def test_a_whole_result_needs_no_final_newline(tmp_path):
    (path := tmp_path / "out.jsonl").write_bytes(EARLIER.rstrip())
    ResultsFile(path).keep_successes()
    assert path.read_bytes() == EARLIER.splitlines(keepends=True)[-1]


def test_a_link_stays_when_its_results_move_aside(tmp_path):
    (real := tmp_path / "real").write_bytes(EARLIER)
    (link := tmp_path / "link").symlink_to(real)
    assert ResultsFile(link).move_aside().read_bytes() == EARLIER
    assert link.readlink() == real and real.read_bytes() == b""


@pytest.mark.parametrize(
    "content",
    [b"notes", line("a").encode(), b'{"id": 7', EARLIER + b"notes", EARLIER.replace(b"\n", b"\r")],
    ids=["text", "input", "json", "appended", "one-line"],
)
def test_resuming_leaves_alone_a_file_that_is_no_results(run, tmp_path, content):
    (output := tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=r"out\.jsonl is not a result"):
        run([line("a")], "--resume")
    assert output.read_bytes() == content


def test_a_full_disk(run, tmp_path):
    (tmp_path / "out.jsonl").symlink_to("/dev/full")
    with pytest.raises(SystemExit, match=r"^octavo: cannot write .*out\.jsonl: No space left"):
        run([line("a"), line("b")])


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
