"""The tasks, under the Hub's names, and finding a model's task from its files."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

from aitune._builtin.pretrained import library
from aitune.errors import TuningError

EMBEDDING, RANKING, GENERATION = "feature-extraction", "text-ranking", "text-generation"
TRANSCRIPTION = "automatic-speech-recognition"
TEXT_TO_IMAGE, UNCONDITIONAL = "text-to-image", "unconditional-image-generation"

# What one sample of each task is.
INPUTS = {
    EMBEDDING: "text",
    RANKING: "pair",
    GENERATION: "text",
    "text-classification": "text",
    "token-classification": "text",
    "zero-shot-classification": "text",
    "fill-mask": "text",
    "image-classification": "picture",
    "object-detection": "picture",
    TRANSCRIPTION: "audio",
    "audio-classification": "audio",
    TEXT_TO_IMAGE: "text",
    UNCONDITIONAL: "nothing",
}

# transformers' tables of model classes. A class may be in several, and the first counts.
_TABLES = {
    "SPEECH_SEQ_2_SEQ": TRANSCRIPTION,
    "CTC": TRANSCRIPTION,
    "AUDIO_CLASSIFICATION": "audio-classification",
    "CAUSAL_LM": GENERATION,
    "SEQUENCE_CLASSIFICATION": "text-classification",
    "TOKEN_CLASSIFICATION": "token-classification",
    "IMAGE_CLASSIFICATION": "image-classification",
    "OBJECT_DETECTION": "object-detection",
}


def find_task(model: str) -> str:
    """`model` is a name on the Hub, or a folder."""
    if index := _read_json(model, "model_index.json"):
        pipeline = getattr(library("diffusers"), str(index.get("_class_name")), None)
        takes_prompt = pipeline is None or "prompt" in inspect.signature(pipeline.__call__).parameters
        return TEXT_TO_IMAGE if takes_prompt else UNCONDITIONAL
    if _read_json(model, "modules.json"):
        kind = (_read_json(model, "config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
        task = {"SentenceTransformer": EMBEDDING, "CrossEncoder": RANKING}.get(kind)
    elif (config := _read_json(model, "config.json")) is None:
        raise TuningError(
            f"{model!r} is no folder and no Hub model with a config.json, modules.json or model_index.json. "
            "Check the name and the network."
        )
    else:
        kind = (config.get("architectures") or ["model of no named class"])[0]
        task = _task_of_class(kind, config)
    if task is None:
        raise TuningError(
            f"The task of {model}, a {kind}, is not known. Name one with --task, or use ait.optimize in Python."
        )
    return task


def _task_of_class(name: str, config: dict[str, Any]) -> str | None:
    tables = library("transformers.models.auto.modeling_auto")
    for table, task in _TABLES.items():
        if _holds(getattr(tables, f"MODEL_FOR_{table}_MAPPING_NAMES"), name):
            gives_one_score = task == "text-classification" and len(config.get("id2label", ())) == 1
            return RANKING if gives_one_score else task
    if name.endswith("ForMaskedLM"):
        return "fill-mask"
    return EMBEDDING if _holds(tables.MODEL_MAPPING_NAMES, name) and "vocab_size" in config else None


def _holds(table: dict[str, Any], name: str) -> bool:
    return any(name == entry or (isinstance(entry, tuple) and name in entry) for entry in table.values())


def _read_json(model: str, name: str) -> Any:
    try:
        path = library("transformers.utils").cached_file(model, name)
    except OSError:  # each kind of model has only some of these files
        return None
    return json.loads(Path(path).read_bytes()) if path else None
