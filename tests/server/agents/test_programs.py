"""Codex and Claude Code, set up as the guide says.

Each is a fresh copy from npm. It runs with an empty home folder, sees none of this machine's
settings, and is in a network namespace that has only loopback and the test's server.
"""

import ctypes
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo import AsyncLLM
from tests.server.agents.scripted import ScriptedServer, call, in_order
from tests.server.running import KEY
from tests.test_docs import ADDRESS, PAGES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() or not all(map(shutil.which, ["npm", "bwrap", "ip"])),
        reason="needs root, npm, bubblewrap and iproute2",
    ),
]

CLONE_NEWNET = 0x40000000
SANDBOX = """bwrap --unshare-pid --unshare-ipc --die-with-parent --proc /proc --dev /dev
    --ro-bind /usr /usr --tmpfs /usr/local --tmpfs /tmp --chdir /project
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    names = "@openai/codex", "@anthropic-ai/claude-code"
    subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", *names], check=True)
    return folder / "node_modules"


@pytest.fixture(scope="module")
def model(talker):
    with AsyncLLM(str(talker), dtype="float32") as llm:
        yield ScriptedServer(llm, served_model_name=["local"])


@pytest.fixture
def run(model, packages, tmp_path):
    """Runs a script in a folder that has `note.txt`."""
    for name in "home", "project":
        (tmp_path / name).mkdir()
    (tmp_path / "project/note.txt").write_text("Owls hunt at night.\n")
    mounts = [
        "--ro-bind",
        packages,
        "/opt/node_modules",
        "--ro-bind",
        shutil.which("node"),
        "/opt/node",
    ]
    mounts += "--bind", tmp_path / "home", "/home/user", "--bind", tmp_path / "project", "/project"

    def isolated(script):
        # Only this thread moves, with the sockets and processes that it then makes.
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        with model.listening() as url:
            script = script.replace(ADDRESS, url).replace("secret", KEY)
            return subprocess.run(
                [shutil.which("bwrap"), *SANDBOX.split()[1:], *mounts, "bash", "-c", script],
                env={"PATH": "/opt:/usr/bin", "HOME": "/home/user"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=500,
            )

    def run(script):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(isolated, script).result()

    return run


def setup_of(section):
    text = PAGES["agents"].read_text().partition(f"## {section}\n")[2]
    return re.search(r"```\w+\n(.*?)```", text, re.S)[1]


def codex(arguments):
    return (
        f"mkdir -p ~/.codex && cat > ~/.codex/config.toml <<'END'\n{setup_of('Codex')}END\n"
        f"OCTAVO_API_KEY=secret /opt/node_modules/.bin/codex exec --skip-git-repo-check {arguments}"
    )


def claude(arguments):
    program = "/opt/node_modules/@anthropic-ai/claude-code-linux-*64/claude"
    return setup_of("Claude Code").replace("\nclaude\n", f"\n{program} -p {arguments}")


@pytest.mark.parametrize(
    ("program", "reading"),
    [
        (codex, call("exec_command", cmd="cat note.txt")),
        (claude, call("Read", file_path="/project/note.txt")),
    ],
    ids=["codex", "claude"],
)
def test_a_tool_round_trip(model, run, program, reading):
    model.say("<think>It is in a file.</think>I will look." + reading, "They hunt in the dark.")
    model.replies += ["Too many turns."] * 9  # Or it would babble to the end of its context.
    result = run(program("'When do they hunt?'"))
    assert (result.returncode, result.stdout.strip()) == (0, "They hunt in the dark."), (
        result.stderr
    )
    first, second = model.prompts
    assert second.startswith(first), "the second turn cannot hit the cache"
    assert in_order(second[len(first) :], "It is in a file.", reading, "Owls hunt at night.")


def test_codex_calls_a_tool_of_a_namespace(model, run):
    model.say(call("goals__get_goal"), "None.")
    assert run(codex("'Any goal?'")).stdout.strip() == "None."
    assert '"goal":null' in model.prompts[1].rpartition("<tool_response>")[2]


@pytest.mark.parametrize(
    ("program", "told"),
    [(codex, "ran out of room"), (claude, "Prompt is too long")],
    ids=["codex", "claude"],
)
def test_a_full_context_is_recognised(model, run, program, told):
    model.say()
    result = run(program("1" * 33_000))
    assert told in result.stdout + result.stderr.replace("1" * 33_000, "")
