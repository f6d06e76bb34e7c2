"""`/v1/rerank`, for a `CrossEncoder`. OpenAI has no such route, so it has the form that Cohere and Jina use."""

from __future__ import annotations

from typing import Any

from pydantic import PositiveInt, field_validator
from starlette.requests import Request
from starlette.responses import Response

from aitune.errors import AITuneError
from aitune_serve.metrics import Metrics
from aitune_serve.protocol import Body, Texts, json_response, read_json
from aitune_serve.routes.base import BatchedRoute
from aitune_serve.settings import Settings
from aitune_serve.text import TokenCounter, check_chars


class _Body(Body):
    query: str
    documents: Texts
    top_n: PositiveInt | None = None
    return_documents: bool = False

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, documents: Any) -> Any:
        if not isinstance(documents, list):
            return documents
        return [document.get("text") if isinstance(document, dict) else document for document in documents]


class Rerank(BatchedRoute):
    path = "/v1/rerank"

    def __init__(self, model: Any, settings: Settings, metrics: Metrics) -> None:
        if model.num_labels != 1:
            raise AITuneError(f"This model gives {model.num_labels} scores for a pair, and ranking takes one.")
        super().__init__(model, settings, metrics)
        self._counter = TokenCounter(model.tokenizer, model.max_seq_length, settings.max_input_chars, settings.truncate)

    def warm_up(self) -> None:
        for texts in self.warm_up_texts(self.model.max_seq_length):
            self.predict([("the", text) for text in texts])

    def predict(self, items: list[Any], **options: Any) -> Any:
        return self.model.predict(items, batch_size=len(items), show_progress_bar=False)

    async def handle(self, request: Request) -> Response:
        body = await read_json(request, _Body)
        check_chars([body.query], self.settings.max_input_chars, "query")
        tokens = await self._counter.count(body.documents, "documents", beside=body.query)
        scores = await self.run([(body.query, document) for document in body.documents])
        results: list[dict[str, Any]] = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]:
            results.append({"index": index, "relevance_score": float(scores[index])})
            if body.return_documents:
                results[-1]["document"] = {"text": body.documents[index]}
        return json_response({"model": self.settings.model_name, "results": results, "usage": {"total_tokens": tokens}})
