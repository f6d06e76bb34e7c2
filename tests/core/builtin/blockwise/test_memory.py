"""What tuning holds beside the model."""

import copy
import weakref

import pytest
import torch
from block_support import stack
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import aitune.torch as ait
from aitune._base.host import make_room
from aitune._capture import recording
from aitune._capture.fp32 import fp32_forward
from aitune._capture.recording import Recording, SampleBudget
from aitune.errors import CorrectnessCheckError
from aitune.plugin import Precision, Transformed
from aitune.torch.backend import TorchEagerBackend, TorchInductorAotBackend
from aitune.torch.tune_strategy import FirstWinsStrategy
from support import Snapshot, mlp, served, small_bert, tokens, trials, tuned


class Fp32Meter(TorchDispatchMode):
    """The most bytes that results in fp32 have held at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def test_a_half_precision_model_is_widened_one_layer_at_a_time():
    model = stack(8, width=128).bfloat16()
    with Fp32Meter() as meter:
        tuned(model, torch.randn(2, 128).bfloat16())
    layer = 4 * model.blocks[0].up.weight.numel()
    assert layer <= meter.peak < 2 * layer


def padded_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    return model, {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [2]])}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
@pytest.mark.parametrize(
    "make",
    [lambda: (small_bert(), tokens(2, 5)), padded_encoder, lambda: (nn.GRU(8, 8), {"input": torch.randn(5, 2, 8)})],
    ids=["bert", "padded encoder", "gru"],
)
def test_the_fp32_run_is_that_of_a_copy_in_fp32(make):
    model, arguments = make()
    expected = copy.deepcopy(model.bfloat16()).float()(**arguments)
    torch.testing.assert_close(fp32_forward(model)(**arguments), expected)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_refusal_says_so_if_the_fp32_run_failed():
    class OnlyHalf(nn.Linear):
        def forward(self, x):
            if x.dtype == torch.float32:
                raise torch.OutOfMemoryError("no room for the activations")
            return super().forward(x)

    with pytest.raises(CorrectnessCheckError, match=r"did not run in fp32: .*no room for the activations"):
        tuned(OnlyHalf(8, 8).bfloat16().eval(), torch.randn(2, 8).bfloat16(), Snapshot(lambda y: 1.1 * y))


def test_recording_keeps_to_its_budget_and_still_spans_the_calls(monkeypatch):
    monkeypatch.setattr(recording, "MAX_RECORDED_BYTES", 6 * 4000)
    budget = SampleBudget()
    recordings = [Recording(nn.Identity(), budget) for _ in range(2)]
    for step in range(200):
        for one in recordings:
            one.add((torch.full((1000,), float(step)),), {}, 1)
        assert budget.held <= 6 * 4000
    for one in recordings:
        (signature,) = one.signatures.values()
        steps = [int(call.tensors[0][0]) for call in signature.calls()]
        assert 2 <= len(steps) <= 4 and min(steps) == 0 and max(steps) >= 64, steps


def test_a_call_that_is_larger_than_the_budget_is_still_tuned(monkeypatch):
    monkeypatch.setattr(recording, "MAX_RECORDED_BYTES", 1)
    fast = tuned(mlp(), torch.randn(16, 8), Snapshot())
    fast(torch.randn(3, 8))
    assert served(fast) == (1, 0)


def test_a_candidate_that_cannot_fit_is_skipped_with_the_sizes():
    class Huge(Snapshot):
        def copied_bytes(self, module):
            return 10**14

        def build(self, *_):
            pytest.fail("it was built")

    strategy = FirstWinsStrategy([Huge(name="huge"), Snapshot()]).enable_performance_validation(False)
    found = trials(ait.optimize(mlp(), torch.randn(2, 8), strategy=strategy))
    assert (found["huge"].status, found["Snapshot"].status) == ("skipped", "selected")
    assert "needs 100,000.0 GB for copies of the weights, and cpu has" in found["huge"].reason


def test_each_stack_counts_the_copies_that_it_makes():
    model = stack(2, width=64)
    size = sum(weight.nbytes for weight in model.parameters())
    assert TorchInductorAotBackend().copied_bytes(model) == 2 * size
    assert TorchInductorAotBackend(share_weights=True).copied_bytes(model) == 0
    assert Transformed(TorchEagerBackend(), [Precision()]).copied_bytes(model) == size // 2
    assert Transformed(TorchInductorAotBackend(), [Precision()]).copied_bytes(model) == 3 * size // 2


@pytest.mark.gpu
def test_samples_past_the_gpus_share_wait_on_the_host(monkeypatch):
    monkeypatch.setattr(recording, "MAX_DEVICE_BYTES", 2 * 4000)
    one = Recording(nn.Identity())
    for step in range(8):
        one.add((torch.full((1000,), float(step), device="cuda"),), {}, 1)
    (signature,) = one.signatures.values()
    assert sum(call.tensors[0].is_cuda for call in signature.calls()) == 2 < len(signature.calls())
    assert [call.tensors[0].is_cuda for call in signature.calls_on_device()] == [True] * 4


@pytest.mark.gpu
def test_a_model_is_tuned_from_samples_that_all_waited_on_the_host(monkeypatch):
    monkeypatch.setattr(recording, "MAX_DEVICE_BYTES", 0)
    fast = tuned(mlp().cuda(), torch.randn(16, 8, device="cuda"), Snapshot())
    fast(torch.randn(3, 8, device="cuda"))
    assert served(fast) == (1, 0)


@pytest.mark.gpu
def test_torchs_cache_is_emptied_only_when_memory_is_short():
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.empty_cache()
    torch.empty(64 << 20, dtype=torch.uint8, device=device)
    reserved = torch.cuda.memory_reserved()
    make_room(device)
    assert torch.cuda.memory_reserved() == reserved
    make_room(device, needed=torch.cuda.mem_get_info()[0])
    assert torch.cuda.memory_reserved() < reserved


@torch.no_grad()
def test_a_vocabulary_is_never_widened_whole(monkeypatch):
    monkeypatch.setattr("aitune._capture.fp32._LARGE", 64 * 100)
    model, ids = nn.Sequential(nn.Embedding(1050, 64), nn.Linear(64, 1050)).bfloat16(), torch.tensor([[3, 1049]])
    expected = copy.deepcopy(model).float()(ids)
    with Fp32Meter() as meter:
        answer = fp32_forward(model)(ids)
    torch.testing.assert_close(answer, expected)
    assert meter.peak < model[0].weight.nbytes / 2
