"""Building a task's model with its own library. Tuning and `ait.from_checkpoint` share this, so both get one model."""

from __future__ import annotations

from typing import Any

import torch

from aitune._builtin.pretrained import library, tasks


def load_model(source: str, task: str, device: torch.device, trust_remote_code: bool = False) -> Any:
    if task in (tasks.EMBEDDING, tasks.RANKING):
        home = library("sentence_transformers")
        cls = home.SentenceTransformer if task == tasks.EMBEDDING else home.CrossEncoder
        return cls(source, device=str(device), trust_remote_code=trust_remote_code).eval()
    if task in (tasks.TEXT_TO_IMAGE, tasks.UNCONDITIONAL):
        return load_diffusion(source, trust_remote_code=trust_remote_code).to(device)
    # The speech pipeline's default of five beams is five times the work.
    options = {"num_beams": 1} if task == tasks.TRANSCRIPTION else {}
    make = library("transformers").pipeline
    pipeline = make(task, source, device=device, trust_remote_code=trust_remote_code, **options)
    if task == tasks.GENERATION and pipeline.tokenizer.pad_token is None:
        pipeline.tokenizer.pad_token = pipeline.tokenizer.eos_token
    return pipeline


def load_diffusion(source: str, **options: Any) -> Any:
    pipeline = library("diffusers").DiffusionPipeline.from_pretrained(source, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
