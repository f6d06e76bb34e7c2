"""Every use that this plugin makes of torch's private interfaces."""

from __future__ import annotations

import torch


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """No public check leaves the GPU running."""
    torch._assert_async(condition, message)
