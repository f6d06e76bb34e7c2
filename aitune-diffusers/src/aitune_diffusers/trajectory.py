"""How well a step's prediction follows from earlier ones, by least squares over a few whole calls."""

from __future__ import annotations

from collections.abc import Sequence

import torch

# Neighbouring predictions are nearly parallel, and huge weights would amplify rounding.
_RIDGE = 1e-9
_CHUNK = 1 << 18
# A scheduler adds noise if its prediction explains less than this share of a typical step.
_EXPLAINED = 0.5


class Trajectory:
    """Holds only inner products: between the predictions of all steps, and then the latents of all steps."""

    def __init__(self, steps: int) -> None:
        self.steps, self._products = steps, torch.zeros(2 * steps, 2 * steps, dtype=torch.float64)

    def add(self, predictions: Sequence[torch.Tensor], latents: Sequence[torch.Tensor]) -> None:
        """All of one shape."""
        for parts in zip(*(tensor.flatten().split(_CHUNK) for tensor in (*predictions, *latents)), strict=True):
            rows = torch.stack([part.double() for part in parts])
            self._products += rows @ rows.T

    def extrapolate(self, known: Sequence[int], wanted: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """For each `wanted` step, the weights of the `known` steps' predictions and of the last one's latents.

        Also the length of each error.
        """
        return self._fit([*known, self.steps + known[-1]], list(wanted))

    def weights(self, known: Sequence[int], wanted: int, is_stochastic: bool) -> list[float]:
        """Of the `known` steps' predictions, of their latents, and of the latents of the `wanted` step itself.

        Only the last hold the noise that a stochastic scheduler has added since. Without noise, latents differ only by
        the predictions between them. A fit would read the skipped ones from that, and feed its own errors back.
        """
        if is_stochastic:
            return self._fit([*known, *(self.steps + step for step in (*known, wanted))], [wanted])[0][0].tolist()
        *of_predictions, of_latents = self.extrapolate(known, [wanted])[0][0].tolist()
        return [*of_predictions, *[0.0] * (len(known) - 1), of_latents, 0.0]

    def is_stochastic(self) -> bool:
        """Whether the scheduler adds noise. A multistep one also reads the predictions before the last."""
        shares = []
        for step in range(self.steps - 1):
            latents, predictions = self.steps + step, range(max(0, step - 2), step + 1)
            moved, unexplained = (self._fit([latents, *more], [latents + 1])[1][0] for more in ((), predictions))
            shares.append(1 - unexplained / moved)
        return bool(torch.stack(shares).nanmedian() < _EXPLAINED)

    def influences(self) -> torch.Tensor:
        """How much of each step's prediction the scheduler adds to the latents. Nothing shows it for the last."""
        shares = [self._fit([i, self.steps + i], [self.steps + i + 1])[0][0, 0] for i in range(self.steps - 1)]
        found = torch.stack([*shares, shares[-1]]).abs()
        return found if found.any() else torch.ones_like(found)

    def _fit(self, given: list[int], wanted: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._products[given]
        products, targets = rows[:, given], rows[:, wanted]
        weights = torch.linalg.solve(products + torch.diag(_RIDGE * products.diagonal() + 1e-30), targets)
        squares = self._products.diagonal()[wanted] - (weights * (2 * targets - products @ weights)).sum(0)
        return weights.T, squares.clamp(min=0).sqrt()
