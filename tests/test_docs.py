"""The docs' examples. The quick ones run here; `-m slow` follows each page as a reader would."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoModelForCausalLM

from octavo import cli
from tests import tiny, tiny_media
from tests.frontend.inputs.test_lora import save_adapter
from tests.server.running import Server

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")))}
# Their Python needs a large model, a server or a reader's files, or changes the registry of models.
ONLY_SLOW = {"adding-a-model", "agents", "encoder-decoder", "images", "lora"}
# The other programs of the docs install or build, or need a GPU or a cluster.
PROGRAMS = {"octavo", "curl", "echo", "lm-eval"}
ADDRESS = "http://127.0.0.1:8000"


def steps(page):
    """(kind, text) of each example, in order. A block that begins with `# NAME.EXT` is a file."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if re.match(r"# \w+\.\w+\n", block):
            yield "file", block
        elif language == "python":
            yield "python" if "import " in block else "fragment", block
        elif language in ("sh", "console"):
            yield from ((language, command) for command in commands(block))


def commands(block):
    text = ""
    for line in block.replace("\\\n", "").splitlines():
        text += line.removeprefix("$ ") + "\n"
        try:
            if words(text):
                yield text
        except ValueError:  # A quotation goes on in the next line.
            continue
        text = ""
    assert not text, f"a quotation is left open: {text}"


def words(command):
    return shlex.split(command, comments=True)


def examples(*kinds, pages=PAGES, matching=""):
    return [
        pytest.param(text, id=name)
        for name, page in PAGES.items()
        for kind, text in steps(page)
        if name in pages and kind in kinds and re.match(matching, text)
    ]


@pytest.mark.parametrize("code", examples("python", pages=PAGES.keys() - ONLY_SLOW))
@pytest.mark.extended
def test_python_blocks_run(code, capsys):
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    "code", examples("python", pages={"ops"}, matching=r"(?s).*paged_attention")
)
def test_the_example_of_ops_prints_the_shape_of_its_output(code, capsys):
    exec(code, {})
    assert "[1, 4, 64]" in capsys.readouterr().out


@pytest.mark.parametrize("command", examples("console"))
@pytest.mark.extended
def test_console_commands_run(command, capsys):
    cli.main(words(command)[1:])
    assert capsys.readouterr().out.strip()


# The flags of `octavo lm-eval` are the harness's, which reads them when the page is followed.
@pytest.mark.parametrize("command", examples("sh", matching="octavo (?!lm-eval)|docker run"))
def test_other_commands_parse(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in examples("file", matching=r"# \w+\.yaml") if "--config" in command else ():
        Path(file.values[0].split()[1]).write_text(file.values[0])
    listed = words(command)
    entry_point = ["serve"] if listed[0] == "docker" else []
    cli.parse(cli.Octavo, entry_point + listed[listed.index("octavo") + 1 :])


@pytest.mark.parametrize("path", sorted(ROOT.glob("docker/*")), ids=lambda path: path.stem)
def test_an_image_takes_the_servers_flags_and_listens_on_its_exposed_port(path, monkeypatch):
    image = path.read_text().rpartition("\nFROM ")[2]
    for name, value in re.findall(r"^ENV (\w+)=(.*)", image, re.M):
        monkeypatch.setenv(name, value)
    _, *entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", image, re.M)[1])
    http = cli.parse(cli.Octavo, [*entry_point, "--model", "gpt2"]).command.http
    assert http.host == "0.0.0.0" and f"EXPOSE {http.port}\n" in image


def test_the_tools_exist_and_have_their_flags():
    options = PAGES["options"].read_text().replace("_", "-")
    of_the_server = {f"--{name}" for name in re.findall(r"^\| `(\S+)`", options, re.M)}
    for page in PAGES.values():
        text = page.read_text().replace("\\\n", "")
        for tool, rest in re.findall(r"\b(tools/[\w./-]*\w)([^`\n]*)", text):
            if (ROOT / tool).is_dir():
                continue
            source = (ROOT / tool).read_text()
            known = set(re.findall(r'"(--[\w-]+)"', source))
            if "parse_known_args" in source:
                known |= of_the_server
            assert set(re.findall(r"--[\w-]+", rest)) <= known, f"{page.name}: {tool}{rest}"


def test_the_options_page_is_current():
    subprocess.run([sys.executable, ROOT / "tools/docs/write_options.py", "--check"], check=True)


def test_links_lead_somewhere():
    for page in ROOT / "CHANGELOG.md", *PAGES.values():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_the_paths_that_pages_name_exist():
    for page in PAGES.values():
        named = re.findall(r"`((?:octavo|csrc|cmake|tests|docker)/[\w./-]*)`", page.read_text())
        for path in named:
            assert (ROOT / path).exists() or (ROOT / "python" / path).exists(), f"{page}: {path}"


def test_the_pages_that_messages_name_exist():
    for source in ROOT.glob("python/**/*.py"):
        for path in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text()):
            assert (ROOT / path).exists(), f"{source} names {path}"


def runnable(page):
    return [
        (kind, text)
        for kind, text in steps(page)
        if kind in ("file", "python")
        or (kind != "fragment" and words(text)[0] in PROGRAMS and "MODEL" not in words(text))
    ]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """A folder with the files that the pages take their reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    Image.new("RGB", (64, 48), "brown").save(folder / "owl.jpg")
    spoken = tiny_media.speech("Owls hunt at night.")
    (folder / "speech.mp3").write_bytes(tiny_media.recording(*spoken, "MP3"))
    base = AutoModelForCausalLM.from_pretrained(tiny.SMOL)
    save_adapter(folder / "adapters/pirate", base, target_modules=["q_proj"])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if runnable(page)])
def test_a_page_can_be_followed(name, readers_files, tmp_path, monkeypatch):
    monkeypatch.chdir(readers_files)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or `datasets` reports local files too.
    with ExitStack() as serving:
        url = None
        for kind, text in runnable(PAGES[name]):
            if kind == "file":
                Path(text.split()[1]).write_text(text)
            elif text.startswith("octavo serve"):
                serving.close()
                url = serving.enter_context(Server(tmp_path / "log", *words(text)[2:])).url
            else:
                # The page's server has taken a free port in place of 8000.
                text = re.sub("^octavo bench serve", rf"\g<0> --base-url {ADDRESS}", text)
                assert url or ADDRESS not in text, f"no server has been started for {text}"
                text = re.sub("^curl", "curl --fail-with-body", text.replace(ADDRESS, url or ""))
                subprocess.run(["python" if kind == "python" else "bash", "-c", text], check=True)
