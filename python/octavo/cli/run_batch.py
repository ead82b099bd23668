"""`octavo run-batch`: a file of requests, with no server."""

import asyncio
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from octavo.cli.model_argument import MODEL_HELP, ModelTag, with_model
from octavo.cli.results_file import ResultsFile
from octavo.core.options import EngineOptions, option
from octavo.core.system.files import check_writable, json_lines, reading
from octavo.core.validation import InvalidValue
from octavo.server.options import ApiOptions

if TYPE_CHECKING:
    from octavo.server.openai.batch import BatchSummary


@dataclass(frozen=True, kw_only=True)
class RunBatch:
    """Answer an OpenAI batch file."""

    model_tag: ModelTag = option(None, MODEL_HELP)
    input_file: Annotated[Path, arg(aliases=["-i"])] = field(
        metadata={"help": "A request on each line: custom_id, method, url and body."}
    )
    output_file: Annotated[Path, arg(aliases=["-o"])] = field(
        metadata={"help": "Gets a result on each line, as each finishes. An old file is kept."}
    )
    resume: bool = option(False, "Keep the output file's successes, and run only the other lines.")
    api: ApiOptions = field(default_factory=ApiOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)

    def run(self) -> None:
        source, target = self.input_file, self.output_file
        with reading(source):
            file = source.open("rb")
        with file:
            if target.is_file() and target.samefile(source):
                raise InvalidValue("the output would overwrite the input; name another file")
            lines = json_lines(file, source)
            first = list(islice(lines, 1))  # A file of another kind fails before the model loads.
            check_writable(target)
            summary = self._answer(chain(first, lines), ResultsFile(target))
        kept = f", {summary.kept} kept" if self.resume else ""
        line = f"{target}: {summary.succeeded} succeeded, {summary.failed} failed{kept}"
        if summary.failed and not (summary.succeeded or summary.kept):
            sys.exit(f"{line}; in {source}, {summary.first_failure}")
        print(line, file=sys.stderr)

    def _answer(self, lines: Iterator[tuple[int, bytes]], results: ResultsFile) -> "BatchSummary":
        engine = with_model(self.engine, self.model_tag)
        done = results.successes() if self.resume else set()

        from octavo.frontend.async_llm import AsyncLLM
        from octavo.server.openai.batch import BatchRun
        from octavo.server.service import Service

        with AsyncLLM.from_engine_args(engine) as llm:
            service = Service(llm, engine.model.model, self.api, capacity=sys.maxsize)
            # Only now, so that a model that fails to load leaves earlier results as they are.
            if self.resume:
                results.keep_successes()
            elif aside := results.move_aside():
                print(f"moved the earlier {self.output_file} to {aside}", file=sys.stderr)
            with results:
                return asyncio.run(BatchRun(service, results.add, done).run(lines))
