"""`/v1/audio/transcriptions`, for a speech recognition pipeline."""

from __future__ import annotations

import asyncio
import copy
import math
from typing import Any

import numpy as np
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from aitune_serve.errors import RequestError
from aitune_serve.media import read_audio
from aitune_serve.protocol import json_response, refuse_unsupported
from aitune_serve.routes.base import BatchedRoute

_NEUTRAL = {
    "response_format": ("json", "text"),
    "prompt": ("",),
    "temperature": ("0", "0.0"),
    "stream": ("false",),
    "timestamp_granularities[]": (),
}


class Transcriptions(BatchedRoute):
    path = "/v1/audio/transcriptions"
    largest_batch = 8

    def warm_up(self) -> None:
        silence = np.zeros(self.model.feature_extractor.sampling_rate, np.float32)
        options = {"max_new_tokens": 8} if self.model.model.can_generate() else {}
        for size in (1, 2):
            self.predict([silence] * size, **options)

    def predict(self, items: list[Any], **options: Any) -> Any:
        # Padding changes what a CTC model hears. Whisper pads every clip to its window in any case.
        is_padded_anyway = hasattr(self.model.feature_extractor, "n_samples") and "return_timestamps" not in options
        options = copy.deepcopy(options)  # the pipeline adds to `generate_kwargs`
        results = self.model(items, batch_size=len(items) if is_padded_anyway else 1, **options)
        return [result["text"] for result in results]

    async def handle(self, request: Request) -> Response:
        async with request.form(max_files=1) as form:
            refuse_unsupported(form, _NEUTRAL)
            file, language, as_text = form.get("file"), form.get("language"), form.get("response_format") == "text"
            if not isinstance(file, UploadFile):
                raise RequestError("Send the audio as the file named 'file' of a multipart form.", "file")
            data = await file.read()
        options = self._language_options(str(language).lower()) if language else {}
        extractor = self.model.feature_extractor
        clip = await asyncio.to_thread(read_audio, data, extractor.sampling_rate, "file")
        if len(clip) > getattr(extractor, "n_samples", math.inf):
            options["return_timestamps"] = True  # Whisper moves its window on by them
        (text,) = await self.run([clip], **options)
        if as_text:
            return PlainTextResponse(text.strip() + "\n")
        usage = {"type": "duration", "seconds": math.ceil(len(clip) / extractor.sampling_rate)}
        return json_response({"text": text.strip(), "usage": usage})

    def _language_options(self, language: str) -> dict[str, Any]:
        config = getattr(self.model.model, "generation_config", None)
        if not getattr(config, "is_multilingual", False):
            return {}  # it has one language, and no way to be told another
        if f"<|{language}|>" not in getattr(config, "lang_to_id", {}):
            raise RequestError(f"This model knows no language {language!r:.40}. Give a code such as 'en'.", "language")
        return {"generate_kwargs": {"language": language}}
