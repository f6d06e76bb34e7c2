"""The application for one checkpoint."""

from __future__ import annotations

import logging
import os
from typing import Any

import prometheus_client
import torch
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

import aitune.torch as ait
from aitune.errors import AITuneError
from aitune_serve.errors import RequestError, internal_error
from aitune_serve.guard import Guard
from aitune_serve.metrics import Metrics
from aitune_serve.protocol import json_response
from aitune_serve.routes.base import Route
from aitune_serve.routes.chat import Chat
from aitune_serve.routes.embeddings import Embeddings
from aitune_serve.routes.images import Images
from aitune_serve.routes.predict import PARAMETERS, Predict
from aitune_serve.routes.rerank import Rerank
from aitune_serve.routes.transcriptions import Transcriptions
from aitune_serve.settings import Settings

logger = logging.getLogger("aitune")

_BY_CLASS: dict[str, type[Route]] = {
    "SentenceTransformer": Embeddings,
    "CrossEncoder": Rerank,
    "DiffusionPipeline": Images,
    "TextGenerationPipeline": Chat,
    "AutomaticSpeechRecognitionPipeline": Transcriptions,
}
# oneDNN compiles a kernel of about 0.6 MB for each size of each matmul on a CPU, and it and torch each keep 1,024.
# Merged requests come in so many sizes that memory would creep up for hours, and most would miss all the same.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)


def create_app(settings: Settings) -> Guard:
    """Load the model and warm it up. Nothing answers before that, `/health` included."""
    for name, capacity in _KERNEL_CACHES.items():
        os.environ.setdefault(name, capacity)
    try:
        model = ait.from_checkpoint(settings.checkpoint, settings.device)
    except ValueError as error:  # no such device
        raise AITuneError(str(error)) from error
    # From here on, its warnings would be about the arguments that we choose, and come with every request.
    logging.getLogger("transformers").setLevel(logging.ERROR)
    metrics = Metrics(model)
    route = _route_class(model)(model, settings, metrics)
    with torch.no_grad():
        route.warm_up()
    if not ait.stats(model)["tuned"]:
        logger.warning("No tuned code ran in the warm-up, so this serves at eager's speed. `aitune show` says why.")
    created = int(settings.checkpoint.stat().st_mtime)

    async def health(request: Request) -> Response:
        return json_response({"status": "ok"})

    async def models(request: Request) -> Response:
        entry = {"id": settings.model_name, "object": "model", "created": created, "owned_by": "aitune"}
        return json_response({"object": "list", "data": [entry]})

    async def report(request: Request) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def fail(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            hint = f" This model is served at POST {route.path}." if error.status_code in (404, 405) else ""
            error = RequestError(f"{error.detail.rstrip('.')}.{hint}", status=error.status_code)
        return (error if isinstance(error, RequestError) else internal_error()).response()

    # No generated pages: they load their scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    app.add_route(route.path, route.handle, ["POST"])
    app.add_route("/v1/models", models)
    app.add_route("/health", health)
    app.add_route("/metrics", report)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, fail)
    return Guard(app, [route.path], settings, metrics)


def _route_class(model: Any) -> type[Route]:
    for cls in type(model).__mro__:
        if cls.__name__ in _BY_CLASS:
            return _BY_CLASS[cls.__name__]
    if getattr(model, "task", None) in PARAMETERS:
        return Predict
    raise AITuneError(f"There is no route for a {type(model).__name__}. Upgrade aitune-serve.")
