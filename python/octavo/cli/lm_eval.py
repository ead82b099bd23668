"""`octavo lm-eval`: lm-evaluation-harness's own command, knowing `--model octavo`."""

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec


@dataclass(frozen=True)
class LmEval:
    """Run lm-evaluation-harness with the arguments that follow, where --model may be octavo."""

    def run(self, arguments: tuple[str, ...] = ()) -> None:
        if find_spec("lm_eval") is None:
            raise ValueError("lm-eval is not installed; pip install 'octavo[eval]'")
        # The harness has no plug-ins, and lists its own models only into an empty registry.
        import_module("lm_eval.models")
        import_module("octavo.evaluation")
        sys.argv = ["lm-eval", *arguments]
        import_module("lm_eval.__main__").cli_evaluate()
