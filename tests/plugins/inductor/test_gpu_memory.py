"""A compile job takes little of the GPU that it shares."""

import threading
import time

import pytest
import torch
from torch import nn

from aitune_backend_inductor import gpu_memory


class Widening(nn.Module):
    def forward(self, x):
        return (x[:, None] * x[None, :]).sum(0)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_saved_program_still_shows_its_largest_activation(is_dynamic, tmp_path):
    dynamic = ({0: torch.export.Dim.AUTO},) if is_dynamic else None
    torch.export.save(torch.export.export(Widening(), (torch.ones(100),), dynamic_shapes=dynamic), tmp_path / "p.pt2")
    assert gpu_memory.largest_activation(torch.export.load(tmp_path / "p.pt2")) == 4 * 100 * 100


@pytest.mark.gpu
def test_heavy_runs_take_turns_and_give_their_memory_back():
    device, events = torch.device("cuda", 0), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)

    def run():
        with gpu_memory.running_on(device, activation=1 << 40):
            events.append("start")
            torch.empty(1 << 28, dtype=torch.uint8, device=device)
            time.sleep(0.2)
            events.append("end")

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["start", "end"] * 2 and torch.cuda.memory_reserved(device) <= before
