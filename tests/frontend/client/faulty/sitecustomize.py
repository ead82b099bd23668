"""With this folder on the path, an engine's process kills or freezes itself when a test says so."""

import os
import signal
from pathlib import Path

from octavo.engine.engine import Engine

POISON_SEED = 666

start = Engine._start
fault = Path(os.environ["FAULT_FILE"])


def start_or_die(engine, step):
    """The file holds a signal, and how many tokens a sequence must have for it to be sent once."""
    sequences = [each.sequence for each in step.seqs]
    if any(each.request.seeds == (POISON_SEED,) and each.generated >= 3 for each in sequences):
        signal.raise_signal(signal.SIGKILL)
    if fault.exists():
        name, tokens = fault.read_text().split()
        if any(each.generated >= int(tokens) for each in sequences):
            fault.unlink()
            signal.raise_signal(signal.Signals[name])
    start(engine, step)


Engine._start = start_or_die
