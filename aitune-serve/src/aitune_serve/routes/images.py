"""`/v1/images/generations`, for a diffusers pipeline."""

from __future__ import annotations

import asyncio
import inspect
import re
import secrets
import time
from typing import Any

import torch
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from aitune_serve.errors import RequestError
from aitune_serve.media import png_base64
from aitune_serve.protocol import Body, json_response, read_json, refuse_unsupported
from aitune_serve.routes.base import BatchedRoute
from aitune_serve.text import check_chars

_MAX_SIDE = 2048
_NEUTRAL = {"response_format": ("b64_json",), "output_format": ("png",), "stream": (False,)}


class _Body(Body):
    prompt: str = ""
    n: int | None = Field(None, ge=1, le=10)
    size: str | None = None
    seed: int | None = Field(None, ge=0, lt=1 << 62)
    num_inference_steps: int | None = Field(None, ge=1, le=1000)


class Images(BatchedRoute):
    """An item is a prompt and a seed, so a picture does not depend on the others in its batch."""

    path = "/v1/images/generations"
    largest_batch = 4

    def warm_up(self) -> None:
        for size in (1, 2):
            self.predict([("the", seed) for seed in range(size)], num_inference_steps=2)

    def _takes(self, parameter: str) -> bool:
        return parameter in inspect.signature(self.model.__call__).parameters

    def predict(self, items: list[Any], **options: Any) -> Any:
        what = {"prompt": [prompt for prompt, _ in items]} if self._takes("prompt") else {"batch_size": len(items)}
        generators = [torch.Generator().manual_seed(seed) for _, seed in items]
        return self.model(**what, generator=generators, output_type="np", **options).images

    async def handle(self, request: Request) -> Response:
        body = await read_json(request, _Body)
        refuse_unsupported(body.model_extra, _NEUTRAL)
        check_chars([body.prompt], self.settings.max_input_chars, "prompt")
        if self._takes("prompt") and not body.prompt:
            raise RequestError("Give a prompt.", "prompt")
        options = self._size_options(body.size) if body.size not in (None, "auto") else {}
        if body.num_inference_steps:
            options["num_inference_steps"] = body.num_inference_steps
        seed = secrets.randbits(62) if body.seed is None else body.seed
        try:
            pictures = await self.run([(body.prompt, seed + index) for index in range(body.n or 1)], **options)
        except ValueError as error:  # how a pipeline refuses a size or a number of steps
            raise RequestError(str(error)) from None
        data = [{"b64_json": await asyncio.to_thread(png_base64, picture)} for picture in pictures]
        return json_response({"created": int(time.time()), "data": data})

    def _size_options(self, size: str | None) -> dict[str, int]:
        if not self._takes("width"):
            raise RequestError("This model draws at one size. Leave size out.", "size")
        match = re.fullmatch(r"([0-9]{1,4})x([0-9]{1,4})", size or "")
        if not match or not all(0 < int(side) <= _MAX_SIDE for side in match.groups()):
            raise RequestError(f"size must be like 512x512, with sides of at most {_MAX_SIDE}.", "size")
        return {"width": int(match[1]), "height": int(match[2])}
