"""A grammar's first compilation, in a process that may crash or be killed.

llguidance bounds most of its work, but not all: a long chain of rules or of `$ref`s overflows its
stack, or takes it many minutes, and a thread can neither be stopped nor crash alone. This file is
that process's script, so it imports nothing of ours and starts quickly.
"""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

CPU_SECONDS = 3
_STACK_BYTES = 1 << 20  # Less than the thread that compiles it afterwards has.


def survives(grammar: str, vocab_size: int, special_tokens: list[str]) -> bool:
    """Whether compiling ends in time and without a crash, even if with an error."""
    job = json.dumps([grammar, vocab_size, special_tokens])
    command = [sys.executable, __file__, str(CPU_SECONDS)]
    process = subprocess.run(command, input=job, text=True, capture_output=True)
    if process.returncode > 0:
        raise RuntimeError(f"the process that tries grammars failed: {process.stderr}")
    return process.returncode == 0


@dataclass
class _Bytes:
    """A vocabulary that is quick to load, and has every token that a grammar can name."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id = 256
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(grammar: str, vocab_size: int, special_tokens: list[str]) -> None:
    tokens = [bytes([b]) for b in range(256)] + [t.encode() for t in ["<end>", *special_tokens]]
    specials = list(range(256, len(tokens)))
    tokens += [b""] * (vocab_size - len(tokens))
    vocabulary = LLTokenizer(TokenizerWrapper(_Bytes(tokens, specials)), slices=[])
    LLMatcher(vocabulary, grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # Its signal ends the process.
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_compile, *json.load(sys.stdin)).result()
