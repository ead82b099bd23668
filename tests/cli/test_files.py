"""A file that cannot be used gives one line, which names it and the cause."""

import io
import subprocess
import sys

import pytest

from octavo.cli import main
from octavo.core.system.files import read_text

LINE = '{"custom_id": "a", "url": "/tokenize", "body": {"prompt": "Hi"}, "prompt": "Hi"}'
READERS = [
    "run-batch -i {file} -o {folder}/out",
    "run-batch -i {folder}/good -o {file} --resume",
    "bench serve --dataset-path {file}",
]


def failure(command, **names):
    with pytest.raises(SystemExit) as ended:
        main(command.format(**names).split())
    (line,) = str(ended.value).splitlines()
    return line


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{LINE}\r\n".encode("utf-16"), "UTF-16"),
        (f"{LINE}\n".encode("utf-16-be"), "UTF-16"),
        (f"[{LINE}]".encode(), "JSON array"),
        (f"\n[\n  {LINE}\n]\n".encode("utf-8-sig"), "JSON array"),
    ],
    ids=["utf-16", "unmarked", "array", "indented"],
)
def test_json_lines_of_another_kind(tmp_path, command, content, cause):
    (file := tmp_path / "given").write_bytes(content)
    (tmp_path / "good").write_text(LINE)
    line = failure(command, file=file, folder=tmp_path)
    assert str(file) in line and cause in line
    assert file.read_bytes() == content and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("port: 1\n".encode("utf-16-le"), "not UTF-8"),
        ("api-key: é\n".encode("latin-1"), "not UTF-8"),
        (b"port: 1\nhost: [a\n", "line 3"),
        (b"api-key: a\napi_key: b\n", "api-key twice"),
    ],
)
def test_a_bad_config(tmp_path, content, cause):
    (file := tmp_path / "given").write_bytes(content)
    line = failure("serve --config {file}", file=file)
    assert str(file) in line and cause in line


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_template_in_utf16(tmp_path, encoding):
    (file := tmp_path / "chat.jinja").write_text("{{ messages }}", encoding)
    with pytest.raises(ValueError, match=r"chat\.jinja is not UTF-8"):
        read_text(file)


def test_a_conversation_in_utf16(monkeypatch, tiny_llava):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Hi\n".encode("utf-16"))))
    assert "standard input is not UTF-8" in failure(f"chat --model {tiny_llava}")


def test_figures_on_a_full_disk(tiny_llama):
    command = f"bench latency --model {tiny_llama} --skip-tokenizer-init --output-len 1"
    line = failure(f"{command} --output-json /dev/full")
    assert line == "octavo: cannot write /dev/full: No space left on device"


def test_standard_output_on_a_full_disk():
    command = f"{sys.executable} -m octavo --version > /dev/full"
    result = subprocess.run(command, shell=True, stderr=subprocess.PIPE, text=True)
    assert result.stderr == "octavo: cannot write standard output: No space left on device\n"
    assert result.returncode == 1
