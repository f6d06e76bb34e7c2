"""A DiT-B/2 that is trained here to draw coloured shapes, since quality means nothing on random weights."""

from __future__ import annotations

from typing import Any

import diffusers
import torch

SIDE, SHAPES = 32, 4
_RATE, _WARM_UP_STEPS, _BATCH = 4e-4, 100, 64
_FULL = {"num_attention_heads": 12, "attention_head_dim": 64, "num_layers": 12, "patch_size": 2}
_TINY = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "patch_size": 8}


class ShapePipeline(diffusers.DiffusionPipeline):
    """Called as `DDIMPipeline` is. Each generator's seed also picks the shape."""

    def __init__(self, transformer: Any, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, count: int, generators: list[torch.Generator], num_inference_steps: int, **_: Any) -> Any:
        pictures = torch.stack([torch.randn(3, SIDE, SIDE, generator=one) for one in generators]).to(self.device)
        labels = torch.tensor([one.initial_seed() % SHAPES for one in generators], device=self.device)
        self.scheduler.set_timesteps(num_inference_steps)
        dtype = self.transformer.dtype  # once, since diffusers walks the model for it
        for step, on_device in zip(self.scheduler.timesteps, self.scheduler.timesteps.to(self.device), strict=True):
            given = pictures.to(dtype)
            guess = self.transformer(given, timestep=on_device.repeat(count), class_labels=labels).sample
            pictures = self.scheduler.step(guess.float(), step, pictures).prev_sample
        return diffusers.ImagePipelineOutput((pictures / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).cpu().numpy())


def _pictures(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A disc, a square, a diamond or a ring on a gradient, from -1 to 1, with its label."""
    labels, grid = torch.randint(SHAPES, (count,)), torch.linspace(-1, 1, SIDE)
    across, down, size = torch.rand(3, count, 1, 1)
    x, y = (grid - across + 0.5).abs(), (grid[:, None] - down + 0.5).abs()
    round_ = torch.hypot(x, y)
    distances = torch.stack([round_, torch.maximum(x, y), x + y, 3 * (round_ - 0.4).abs()])
    inside = torch.sigmoid(30 * (0.25 + 0.3 * size - distances[labels, torch.arange(count)]))[:, None]
    colour, top, bottom = 2 * torch.rand(3, count, 3, 1, 1) - 1
    return torch.lerp(torch.lerp(top, bottom, grid[:, None] / 2 + 0.5), colour, inside), labels


@torch.enable_grad()
def trained_pipeline(device: str, steps: int, tiny: bool) -> ShapePipeline:
    torch.manual_seed(0)
    scheduler = diffusers.DDIMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    with torch.device(device):
        sizes = {"in_channels": 3, "sample_size": SIDE, "num_embeds_ada_norm": SHAPES, **(_TINY if tiny else _FULL)}
        model = diffusers.DiTTransformer2DModel(**sizes).eval()  # or each block would drop labels of its own
        for name, weight in model.named_parameters():
            if "norm1.linear" in name or "proj_out" in name:  # adaLN-Zero: every block starts as the identity
                torch.nn.init.zeros_(weight)
        optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0, fused=True)
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / _WARM_UP_STEPS, 1 - n / steps))
        for step in range(steps):
            pictures, labels = _pictures(_BATCH)
            noise, timesteps = torch.randn_like(pictures), torch.randint(len(scheduler), (_BATCH,))
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                guess = model(scheduler.add_noise(pictures, noise, timesteps), timesteps, labels).sample
            loss = torch.nn.functional.mse_loss(guess.float(), scheduler.get_velocity(pictures, noise, timesteps))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
            if step % (steps // 10) == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
    return ShapePipeline(model.to(torch.bfloat16 if device == "cuda" else torch.float32), scheduler)
