"""Scoring documents against queries: by a cross-encoder, or by the cosine of two embeddings."""

from collections.abc import Iterator, Sequence
from typing import Any

from octavo.core.outputs import RequestOutput, ScoringOutput, ScoringRequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue, checked
from octavo.frontend.inputs.classification import Classifier
from octavo.frontend.inputs.embeddings import Embedder, unit
from octavo.frontend.inputs.pairs import PairOptions, PairTexts


class Scoring:
    """The pairs of one call: run a request for each of `prompts`, and give `results` the outputs.

    One query goes with every document, and several go with one document each.
    """

    def __init__(
        self,
        task: Classifier | Embedder,
        texts: PairTexts,
        queries: Any,
        documents: Any,
        params: PoolingParams,
        options: PairOptions,
    ) -> None:
        task.check_params(params)
        self.task, self.params = task, params
        self._texts, self._options = texts, options
        self._queries, self.documents = _texts("queries", queries), _texts("documents", documents)
        if len(self._queries) not in (1, len(self.documents)):
            raise InvalidValue(
                f"{len(self._queries)} queries came with {len(self.documents)} documents; give one "
                f"query for all, or one for each",
                "queries",
            )
        if isinstance(task, Embedder):
            options.refuse_template("this model embeds each text alone")
        elif (count := len(task.classes.labels)) != 1:
            raise InvalidValue(
                f"a score needs a model with one label, and this has {count}; use classify", "model"
            )

    def __len__(self) -> int:
        """The number of `prompts`."""
        return len(self.documents) + len(self._queries) * isinstance(self.task, Embedder)

    def prompts(self) -> Iterator[Prompt]:
        """Tokenises as it goes, which may be slow."""
        options, queries = self._options, self._queries
        if isinstance(self.task, Classifier):
            pairs = self._texts.encoder(self.params, options)
            yield from map(pairs, self._for_each_document(queries), self.documents)
            return
        for texts, most in (
            (queries, options.max_tokens_per_query),
            (self.documents, options.max_tokens_per_doc),
        ):
            for text in texts:
                special = options.add_special_tokens is not False
                yield {"prompt": self._texts.shortened(text, most), "add_special_tokens": special}

    def results(self, outputs: Sequence[RequestOutput]) -> list[ScoringRequestOutput]:
        task, params = self.task, self.params
        if isinstance(task, Classifier):
            return [_result(task.vector(output, params).item(), output) for output in outputs]
        count = len(self._queries)
        return [
            _result(float(unit(task.vector(a, params)) @ unit(task.vector(b, params))), a, b)
            for a, b in zip(self._for_each_document(outputs[:count]), outputs[count:], strict=True)
        ]

    def _for_each_document(self, by_query: Sequence[Any]) -> list[Any]:
        return list(by_query) * (len(self.documents) // len(by_query))


def _texts(name: str, given: Any) -> list[str]:
    texts = checked(name, given, str | list[str])
    if texts == []:
        raise InvalidValue(f"{name} is an empty list; give at least one text", name)
    return [texts] if isinstance(texts, str) else texts


def _result(score: float, *outputs: RequestOutput) -> ScoringRequestOutput:
    return ScoringRequestOutput(
        outputs[-1].request_id,
        ScoringOutput(score),
        [token for output in outputs for token in output.prompt_token_ids],
        sum(output.num_cached_tokens for output in outputs),
    )
