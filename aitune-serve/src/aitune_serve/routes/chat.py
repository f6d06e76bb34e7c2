"""`/v1/chat/completions`, for a text generation pipeline. Concurrent calls join the running batch of `generate`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import attrs
import torch
from jinja2 import TemplateError
from pydantic import Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from aitune_serve.errors import RequestError, internal_error
from aitune_serve.metrics import Metrics
from aitune_serve.protocol import MAX_INPUTS, Body, OneOrMore, json_response, read_json, refuse_unsupported, to_json
from aitune_serve.routes.base import Route
from aitune_serve.settings import Settings
from aitune_serve.streaming import StopGenerating, TextStreamer
from aitune_serve.text import position_limit

logger = logging.getLogger("aitune")

_DEFAULT_NEW_TOKENS = 1024
# Dividing logits by less would overflow them, and sampling there is greedy anyway.
_MIN_TEMPERATURE = 0.01
_NEUTRAL = {
    "n": (1,),
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    # Other servers' additions to the protocol.
    "repetition_penalty": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
}


class _Part(Body):
    type: Literal["text"]
    text: str


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _StreamOptions(Body):
    include_usage: bool | None = None


class _Body(Body):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_INPUTS)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=4), OneOrMore] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@attrs.define
class _Completion:
    prompt: list[int]
    options: dict[str, Any]
    stops: list[str]
    new_tokens: int = 0
    finish_reason: str = "stop"

    def usage(self) -> dict[str, int]:
        prompt, new = len(self.prompt), self.new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


class Chat(Route):
    path = "/v1/chat/completions"

    def __init__(self, model: Any, settings: Settings, metrics: Metrics) -> None:
        super().__init__(model, settings, metrics)
        self._tokenizer, self._max_tokens = model.tokenizer, position_limit(model.tokenizer, model.model)
        ends = model.model.generation_config.eos_token_id
        self._end_tokens = ends if isinstance(ends, list) else [ends]
        # Each thread waits in one `generate`. Further requests wait for a thread.
        self._threads = ThreadPoolExecutor(settings.max_batch_size, "chat")
        self._generating: set[TextStreamer] = set()

    def warm_up(self) -> None:
        for words in (1, 20, 40):
            prompt = self._encode([{"role": "user", "content": " ".join(["the"] * words)}])
            for do_sample in (False, True):
                options = {"do_sample": do_sample, "min_new_tokens": 4, "max_new_tokens": 4}
                self._generate(prompt[: self._max_tokens - 4], options, TextStreamer(self._tokenizer, [], len))

    async def handle(self, request: Request) -> Response:
        body = await read_json(request, _Body)
        refuse_unsupported(body.model_extra, _NEUTRAL)
        messages = [message.plain() for message in body.messages]
        size, limit = sum(len(message["content"]) for message in messages), self.settings.max_input_chars
        if size > limit:
            raise RequestError(f"The messages have {size} characters, and the limit is {limit}.", "messages")
        prompt = await asyncio.to_thread(self._encode, messages)
        completion = _Completion(prompt, self._options(body, len(prompt)), body.stop or [])
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.settings.model_name}
        if body.stream:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return StreamingResponse(self._events(completion, head, with_usage), media_type="text/event-stream")
        text = "".join([piece async for piece in self._pieces(completion)])
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
        return json_response({**head, "object": "chat.completion", "choices": [choice], "usage": completion.usage()})

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        is_chat = bool(self._tokenizer.chat_template)
        if is_chat:
            try:
                text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            except TemplateError as error:
                raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from None
        else:
            text = "\n".join(message["content"] for message in messages)
        return list(self._tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"])

    def _options(self, body: _Body, prompt_tokens: int) -> dict[str, Any]:
        room, wanted = self._max_tokens - prompt_tokens, body.max_completion_tokens or body.max_tokens
        if not prompt_tokens:
            raise RequestError("The messages are empty.", "messages")
        if room < (wanted or 1):
            raise RequestError(
                f"The messages make {prompt_tokens} tokens, and the answer may take {wanted or 1}, but the model has "
                f"room for {self._max_tokens} in all.",
                "messages",
            )
        options: dict[str, Any] = {"max_new_tokens": wanted or min(room, _DEFAULT_NEW_TOKENS)}
        sampling = body.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        if sampling.get("temperature", 1) < _MIN_TEMPERATURE:
            options["do_sample"] = False
        elif sampling:
            options |= {"do_sample": True, **sampling}
        if body.seed is not None:
            options["sampling_seed"] = body.seed
        return options

    def _generate(self, prompt: list[int], options: dict[str, Any], streamer: TextStreamer) -> None:
        ids = torch.tensor([prompt], device=self.model.device)
        model, options = self.model.model, {"num_beams": 1, "pad_token_id": self._tokenizer.pad_token_id, **options}
        if "sampling_seed" in options:  # `generate` takes an entry that it does not know only in a configuration
            options = {"generation_config": type(model.generation_config)(**options)}
        with contextlib.suppress(StopGenerating):
            model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)

    def _generate_and_count(self, completion: _Completion, streamer: TextStreamer) -> None:
        self._generating.add(streamer)
        self.metrics.batch_size.observe(len(self._generating))
        try:
            self._generate(completion.prompt, completion.options, streamer)
        finally:
            self._generating.discard(streamer)

    async def _pieces(self, completion: _Completion) -> AsyncGenerator[str, None]:
        """The answer's text. Generation ends if this is closed early."""
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        streamer = TextStreamer(
            self._tokenizer, completion.stops, lambda piece: loop.call_soon_threadsafe(pieces.put_nowait, piece)
        )
        work = loop.run_in_executor(self._threads, self._generate_and_count, completion, streamer)
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            await work
        finally:
            streamer.is_cancelled = True
            work.cancel()
        completion.new_tokens = len(streamer.tokens)
        if not streamer.found_stop and streamer.tokens[-1] not in self._end_tokens:
            completion.finish_reason = "length"

    async def _events(self, completion: _Completion, head: dict[str, Any], with_usage: bool) -> AsyncIterator[bytes]:
        head = {**head, "object": "chat.completion.chunk"}

        def chunk(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
            return _event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

        yield chunk({"role": "assistant", "content": ""})
        try:
            async with contextlib.aclosing(self._pieces(completion)) as pieces:
                async for piece in pieces:
                    yield chunk({"content": piece})
        except Exception:  # the status has been sent, so the error travels as an event
            logger.exception("A request to %s failed.", self.path)
            yield _event(internal_error().body())
            return
        yield chunk({}, completion.finish_reason)
        if with_usage:
            yield _event({**head, "choices": [], "usage": completion.usage()})
        yield b"data: [DONE]\n\n"


def _event(value: Any) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"
