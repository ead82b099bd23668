"""`octavo chat` and `octavo generate`, with piped input and through a pseudo-terminal."""

import io
import os
import re
import stat
import sys

import pexpect
import pytest

from octavo.cli import main
from octavo.cli.text.answers import Answerer

UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"


@pytest.fixture
def run(scripted, capsys, monkeypatch):
    """Run a command on piped text. Gives its output, its asides and the prompts that it ran."""
    stream = Answerer.stream

    def run(command, *words, piped=""):
        prompts = []

        def spy(self, request, answer):
            prompts.append(self.llm.requests.tokenizer.hf.decode(request.request.prompt))
            stream(self, request, answer)

        monkeypatch.setattr(Answerer, "stream", spy)
        monkeypatch.setattr("sys.stdin", io.StringIO(piped))
        main([command, *(word.replace("MODEL", scripted) for word in words)])
        return *capsys.readouterr(), prompts

    return run


@pytest.mark.parametrize(
    ("words", "piped"),
    [
        (["MODEL", "a\nb"], "unread"),
        (["MODEL", "--temperature", "0", "a\nb"], ""),
        (["a\nb", "--model", "MODEL"], "unread"),
        (["MODEL"], "\ufeffa\r\nb\r\n"),
        (["--model", "MODEL"], "a\nb"),
    ],
)
def test_ways_to_give_the_model_and_the_prompt(run, words, piped):
    assert run("generate", *words, piped=piped) == ("①\n", "", ["[user]a\nb[assistant]1"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["generate", "org/name:Q4_K_M"], "no prompt; write octavo generate org/name:Q4_K_M"),
        (["generate", "a/b", "Hi", "--model", "c/d"], "named twice, as a/b and as --model c/d"),
        (["bench", "latency", "a/b", "--model", "c/d"], "named twice"),
        (["bench", "serve", "a", "--model", "b"], "named twice"),
        (["generate", "Hi", "--raw", "--system-prompt", "x"], "takes no --system-prompt"),
    ],
)
def test_refusals(run, words, cause):
    with pytest.raises(SystemExit, match=cause):
        run(*words)


def test_only_the_answer_goes_to_standard_output_and_into_the_conversation(run):
    out, err, prompts = run("chat", "MODEL", piped="think\nnext\n")
    assert (out, err) == ("ok\n③\n", "hm\n\n")
    assert prompts[1] == "[user]think[assistant]ok[user]next[assistant]3"


def test_commands(run):
    lines = "a", "/system Be brief.", "b", "/clear", "/usr is what?", "/system -", "c", "/bye", "d"
    out, _, prompts = run("chat", "MODEL", piped="\n".join(lines))
    assert out.split() == list("①④②③")
    assert prompts[2] == "[system]Be brief.[user]/usr is what?[assistant]2"


def test_an_answer_may_fill_the_context(run):
    out, err, (prompt,) = run("generate", "MODEL", "loop", "--max-model-len", "400")
    assert len(prompt) + len(out.strip()) == 400 and "filled the context" in err


def test_a_full_context_loses_its_oldest_turns_but_not_the_system_message(run):
    flags = "--max-model-len", "160", "--system-prompt", "S"
    _, err, prompts = run("chat", "MODEL", *flags, piped="".join(f"m{i}\n" for i in range(12)))
    assert re.search(r"oldest \d turns were dropped", err) and "octavo:" not in err
    for last, prompt in enumerate(prompts):
        kept = list(map(int, re.findall(r"\]m(\d+)", prompt)))
        assert prompt.startswith("[system]S") and kept == list(range(kept[0], last + 1))
        assert len(kept) > 1 or last == 0
    assert len(prompts) == 12 and kept[0] > 0


def test_old_turns_make_way_for_an_answer_under_way(run):
    flags = "--max-model-len", "160", "--max-tokens", "120"
    out, err, prompts = run("chat", "MODEL", *flags, piped=f"{'a' * 80}\nloop\n")
    assert out.split() == ["①", "xy" * 60] and "oldest turn was dropped" in err
    assert prompts[2].startswith("[user]loop[assistant]Lxy")


def test_a_message_that_can_never_fit_costs_no_turn(run):
    piped = f"a\n{'b' * 200}\n/system {'c' * 200}\nd\n"
    out, err, _ = run("chat", "MODEL", "--max-model-len", "160", piped=piped)
    assert out.split() == ["①", "③"] and err.count("maximum context length is 160") == 2


def test_at_a_terminal(scripted, tmp_path):
    history = tmp_path / "octavo/chat_history"
    history.parent.mkdir()
    history.touch(0o600)
    history.write_text("\n# yesterday\n+think\n")
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm"}
    env["PROMPT_TOOLKIT_NO_CPR"] = "1"
    words = ["-m", "octavo", "chat", scripted]
    with pexpect.spawn(sys.executable, words, env=env, encoding="utf-8", timeout=120) as chat:

        def enter(keys, expected):
            chat.expect_exact("Send a message")
            chat.send(keys)
            chat.expect_exact(expected)

        enter(UP, "think")
        chat.send("\r")
        chat.expect(r"\x1b\[2mm\x1b\[22m|\x1b\[2mhm\x1b\[22m")
        chat.expect(r"\n\r\nok\r\n")
        enter("\x1b[200~one\r/bye\rthree\x1b[201~\r", "③")
        enter(f"lop{LEFT}o\r", "xyxy")
        chat.sendintr()
        enter("discarded\x03", "Ctrl-D or /bye")
        enter(f"a{ALT_ENTER}b\r", "⑦")
        enter("/nope\r", "no command /nope")
        enter("/help\r", "Forget the conversation")
        enter("/clear\r", "cleared")
        enter('"""c\rd"""\r', "①")
        enter("/bye\r", pexpect.EOF)
    assert chat.exitstatus == 0
    assert "+one\n+/bye\n+three\n" in history.read_text() and "+a\n+b\n" in history.read_text()


def test_a_new_history_is_private_and_one_that_cannot_be_written_is_done_without(
    tmp_path, monkeypatch
):
    from octavo.cli.text.line_editor import _SavedHistory

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    _SavedHistory().append_string("secret")
    path = tmp_path / "octavo/chat_history"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    monkeypatch.setenv("XDG_STATE_HOME", str(path))
    (history := _SavedHistory()).append_string("kept in memory")
    assert history.get_strings() == ["kept in memory"]
