"""What one copy of the application is started with."""

from __future__ import annotations

from pathlib import Path

import attrs


@attrs.frozen
class Settings:
    checkpoint: Path
    device: str | None = None
    api_key: str | None = attrs.field(default=None, repr=False)
    truncate: bool = False
    max_batch_size: int = 32
    max_requests: int = 256
    max_body_mb: int = 25
    max_input_chars: int = 100_000

    @property
    def model_name(self) -> str:
        return self.checkpoint.stem
