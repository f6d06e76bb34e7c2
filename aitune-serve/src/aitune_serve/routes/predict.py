"""`/predict`, for the transformers pipelines that OpenAI's protocol has no route for."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from PIL import Image
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from aitune_serve import media
from aitune_serve.errors import RequestError
from aitune_serve.metrics import Metrics
from aitune_serve.protocol import Body, Texts, json_response, read_json
from aitune_serve.routes.base import BatchedRoute
from aitune_serve.settings import Settings
from aitune_serve.text import TokenCounter, check_chars, position_limit

# The tasks, and the options of each that a request may set.
PARAMETERS = {
    "text-classification": {"top_k"},
    "token-classification": {"aggregation_strategy"},
    "zero-shot-classification": {"candidate_labels", "multi_label"},
    "fill-mask": {"top_k"},
    "image-classification": {"top_k"},
    "object-detection": {"threshold"},
    "audio-classification": {"top_k"},
}
_HYPOTHESIS = "This example is {}."


class _Parameters(pydantic.BaseModel, extra="allow"):
    top_k: int | None = Field(default=None, ge=1, le=1000)
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None
    candidate_labels: Annotated[list[str], Field(min_length=1, max_length=100)] | None = None
    multi_label: bool | None = None
    threshold: float | None = Field(default=None, ge=0, le=1)


class _Body(Body):
    inputs: Texts
    parameters: _Parameters = _Parameters()


class Predict(BatchedRoute):
    path = "/predict"

    def __init__(self, model: Any, settings: Settings, metrics: Metrics) -> None:
        super().__init__(model, settings, metrics)
        self._task: str = model.task
        self._takes_audio = self._task == "audio-classification"
        self._takes_text = not self._takes_audio and self._task not in ("image-classification", "object-detection")
        # Cutting would lose the other tasks' entities, mask or hypothesis.
        self._truncates = settings.truncate and self._task == "text-classification"
        if self._takes_text:
            self._max_tokens = position_limit(model.tokenizer, model.model)
            self._counter = TokenCounter(model.tokenizer, self._max_tokens, settings.max_input_chars, self._truncates)
        # Padding would change a clip's or a detector's answer, and some tokenizers have nothing to pad with.
        pads = self._takes_text and model.tokenizer.pad_token is not None
        self._runs_batches = pads or self._task == "image-classification"

    def warm_up(self) -> None:
        if self._takes_audio:
            self.predict([np.zeros(self.model.feature_extractor.sampling_rate, np.float32)])
        elif not self._takes_text:
            for size in (1, 2):
                self.predict([Image.new("RGB", (320, 240))] * size)
        else:
            options = {"candidate_labels": ["the"]} if self._task == "zero-shot-classification" else {}
            mask = self.model.tokenizer.mask_token if self._task == "fill-mask" else ""
            for texts in self.warm_up_texts(self._max_tokens):
                self.predict([text + mask for text in texts], **options)

    def predict(self, items: list[Any], **options: Any) -> Any:
        rows = len(items) * len(options.get("candidate_labels", [None]))
        if self._truncates:
            options |= {"truncation": True, "max_length": self._max_tokens}
        results = self.model(items, batch_size=min(rows, self.batch_size) if self._runs_batches else 1, **options)
        # This pipeline alone unwraps the answer to a list of one.
        return [results] if self._task == "fill-mask" and len(items) == 1 else results

    async def handle(self, request: Request) -> Response:
        body = await read_json(request, _Body)
        options = body.parameters.model_dump(exclude_none=True)
        if self._task == "text-classification" and "top_k" in body.parameters.model_fields_set:
            options["top_k"] = body.parameters.top_k  # None asks for every label
        for name in sorted(options.keys() - PARAMETERS[self._task]):
            known = ", ".join(sorted(PARAMETERS[self._task]))
            raise RequestError(f"{self._task} takes no {name:.40}. It takes {known}.", f"parameters.{name}")
        if self._takes_text:
            await self._check_texts(body.inputs, options)
            return json_response({"outputs": await self.run(body.inputs, **options)})
        outputs = []
        for start in range(0, len(body.inputs), self.batch_size):  # so that few are decoded at a time
            items = await asyncio.to_thread(self._decode, body.inputs[start : start + self.batch_size], start)
            outputs += await self.run(items, **options)
        return json_response({"outputs": outputs})

    async def _check_texts(self, texts: list[str], options: dict[str, Any]) -> None:
        hypothesis = None
        if self._task == "zero-shot-classification":
            if "candidate_labels" not in options:
                raise RequestError("Give parameters.candidate_labels.", "parameters.candidate_labels")
            check_chars(options["candidate_labels"], self.settings.max_input_chars, "parameters.candidate_labels")
            hypothesis = _HYPOTHESIS.format(max(options["candidate_labels"], key=len))
        if self._task == "fill-mask" and not all(self.model.tokenizer.mask_token in text for text in texts):
            raise RequestError(f"Each of the inputs must hold {self.model.tokenizer.mask_token}.", "inputs")
        await self._counter.count(texts, "inputs", beside=hypothesis)

    def _decode(self, encoded: list[str], start: int) -> list[Any]:
        items = []
        for index, text in enumerate(encoded, start):
            param = f"inputs[{index}]"
            data = media.from_base64(text, param)
            if self._takes_audio:
                items.append(media.read_audio(data, self.model.feature_extractor.sampling_rate, param))
            else:
                items.append(media.read_picture(data, param))
        return items
