"""`/v1/embeddings`, for a `SentenceTransformer`."""

from __future__ import annotations

import base64
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from aitune_serve.errors import RequestError
from aitune_serve.metrics import Metrics
from aitune_serve.protocol import Body, Texts, json_response, read_json
from aitune_serve.routes.base import BatchedRoute
from aitune_serve.settings import Settings
from aitune_serve.text import TokenCounter


class _Body(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class Embeddings(BatchedRoute):
    path = "/v1/embeddings"

    def __init__(self, model: Any, settings: Settings, metrics: Metrics) -> None:
        super().__init__(model, settings, metrics)
        self._counter = TokenCounter(model.tokenizer, model.max_seq_length, settings.max_input_chars, settings.truncate)
        self._dimensions = len(self.predict(["the"])[0])

    def warm_up(self) -> None:
        for texts in self.warm_up_texts(self.model.max_seq_length):
            self.predict(texts)

    def predict(self, items: list[Any], **options: Any) -> Any:
        return self.model.encode(items, batch_size=len(items), show_progress_bar=False)

    async def handle(self, request: Request) -> Response:
        body = await read_json(request, _Body)
        if body.dimensions not in (None, self._dimensions):
            raise RequestError(f"This model's embeddings have {self._dimensions} dimensions.", "dimensions")
        tokens = await self._counter.count(body.input, "input")
        vectors = await self.run(body.input)
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "model": self.settings.model_name, "data": data, "usage": usage})
