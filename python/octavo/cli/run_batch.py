"""`octavo run-batch`: a file of requests, with no server."""

import asyncio
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from tyro.conf import arg

from octavo.core.options import EngineOptions, option
from octavo.core.validation import InvalidValue
from octavo.server.options import ApiOptions


@dataclass(frozen=True, kw_only=True)
class RunBatch:
    """Answer an OpenAI batch file."""

    input_file: Annotated[Path, arg(aliases=["-i"])] = field(
        metadata={"help": "A request on each line: custom_id, method, url and body."}
    )
    output_file: Annotated[Path, arg(aliases=["-o"])] = field(
        metadata={"help": "Gets a result on each line, as each finishes."}
    )
    resume: bool = option(False, "Keep the output file's successes, and run only the other lines.")
    api: ApiOptions = field(default_factory=ApiOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)

    def run(self) -> None:
        source, target = self.input_file, self.output_file
        if target.exists() and target.samefile(source):
            raise InvalidValue("the output would overwrite the input; name another file")
        done = _keep_successes(target) if self.resume and target.is_file() else set()
        with source.open("rb") as lines, target.open("ab") as results:
            from octavo.frontend.async_llm import AsyncLLM
            from octavo.server.batch import BatchRun
            from octavo.server.service import Service

            with AsyncLLM.from_engine_args(self.engine) as llm:
                service = Service(llm, self.engine.model.model, self.api, capacity=sys.maxsize)
                # Only now, so that a model that fails to load costs no earlier results.
                if target.is_file() and not self.resume:
                    results.truncate(0)
                tally = asyncio.run(BatchRun(service, results, done).run(lines))
        kept = f", {tally.kept} kept" if self.resume else ""
        print(
            f"{target}: {tally.succeeded} succeeded, {tally.failed} failed{kept}", file=sys.stderr
        )


class _Result(msgspec.Struct):
    custom_id: str | None
    error: Any


def _keep_successes(path: Path) -> set[str]:
    """Drop failures and a torn last line from a file of results. Return the ids that are left."""
    done = set()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        kept = Path(folder, path.name)
        with path.open("rb") as lines, kept.open("wb") as out:
            for number, line in enumerate(lines, 1):
                if not line.strip() or not line.endswith(b"\n"):
                    continue
                try:
                    result = msgspec.json.decode(line.decode("utf-8-sig"), type=_Result)
                except ValueError as error:
                    raise InvalidValue(
                        f"cannot resume: line {number} of {path} is not a result ({error})"
                    ) from None
                if result.error is None and result.custom_id is not None:
                    done.add(result.custom_id)
                    out.write(line)
        shutil.copymode(path, kept)
        kept.replace(path)
    return done
