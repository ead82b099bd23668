"""/score and /rerank, under each of their paths."""

from typing import Any

from msgspec import Struct

from octavo.core.validation import Count, InvalidValue
from octavo.frontend.inputs.pairs import PairOptions
from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.openai.routes.pooling import PoolingBody, envelope, pool

_Texts = str | list[str]


class PairBody(PoolingBody, kw_only=True):
    """The base of the bodies that pair queries with documents."""

    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    instruction: str | None = None


class ScoreBody(PairBody, kw_only=True):
    """Queries and documents to score, each under one of its names."""

    queries: _Texts | None = None
    text_1: _Texts | None = None
    data_1: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_2: _Texts | None = None
    data_2: _Texts | None = None

    def one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidValue(f"give exactly one of {', '.join(names)}", (given or names)[0])
        return given[0]


class Document(Struct, forbid_unknown_fields=True):
    """A document as clients of Jina and Cohere may send it."""

    text: str


class RerankBody(PairBody, kw_only=True):
    """Documents to sort by how well they match a query."""

    query: str
    documents: str | list[str | Document]
    top_n: Count = 0
    return_documents: bool = True


async def score(context: RequestContext, body: ScoreBody) -> Json:
    first = body.one_of("queries", "text_1", "data_1")
    second = body.one_of("documents", "items", "text_2", "data_2")
    try:
        around, scores = await _scores(context, body, getattr(body, first), getattr(body, second))
    except InvalidValue as error:
        error.field = {"queries": first, "documents": second}.get(error.field or "", error.field)
        raise
    data = [{"index": i, "object": "score", "score": each} for i, each in enumerate(scores)]
    return around | {"data": data}


async def rerank(context: RequestContext, body: RerankBody) -> Json:
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each.text if isinstance(each, Document) else each for each in given]
    around, scores = await _scores(context, body, body.query, texts)
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    return around | {"results": results}


async def _scores(
    context: RequestContext, body: PairBody, queries: _Texts, documents: _Texts
) -> tuple[Json, list[float]]:
    """The response's envelope, and each pair's score."""
    service = context.service
    if isinstance(documents, list) and len(documents) > (limit := service.options.max_prompts):
        raise InvalidValue(
            f"{len(documents)} documents are over the limit of {limit} (max_prompts); send fewer",
            "documents",
        )
    # `--chat-template` has replaced the tokenizer's own, and only a cross-encoder can use it.
    is_given = service.options.chat_template and service.llm.pooling_task.name == "classify"
    options = PairOptions(
        max_tokens_per_query=body.max_tokens_per_query,
        max_tokens_per_doc=body.max_tokens_per_doc,
        instruction=body.instruction,
        chat_template=service.llm.requests.tokenizer.hf.chat_template if is_given else None,
        chat_template_kwargs=body.chat_template_kwargs,
        add_special_tokens=body.add_special_tokens,
    )
    work = await context.offload(service.llm.scoring, queries, documents, body.params(), options)
    context.reserve(len(work))
    outputs = await pool(context, body, work.task, work.prompts(), work.params, "documents")
    results = await context.offload(work.results, outputs)
    return envelope(context, body, "score", outputs), [each.outputs.score for each in results]


ENDPOINTS: list[Endpoint[Any]] = [
    *(Endpoint(f"{version}/score", ScoreBody, score) for version in ("", "/v1")),
    *(Endpoint(f"{version}/rerank", RerankBody, rerank) for version in ("", "/v1", "/v2")),
]
