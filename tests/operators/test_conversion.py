"""The ONNX conversion beyond single fp32 operators."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from aitune.plugin import OnnxSource
from aitune.torch.backend import ONNXRuntimeBackend
from backend_support import built_directly, jobs_here
from support import Function

pytestmark = pytest.mark.slow


def converted(model, x):
    with jobs_here():
        return built_directly(ONNXRuntimeBackend(), model, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_the_repairs_hold_in_other_dtypes(dtype):
    model = Function(lambda x: (F.logsigmoid(x), x.expm1(), *x.max(1), x % 3, x.clamp(min=1), x.sign()))
    x = torch.tensor([[-40, 1e-4, 0, 7.5], [2, torch.nan, -1, 9]], dtype=dtype)
    torch.testing.assert_close(converted(model, x.nan_to_num()).infer(x), model(x), equal_nan=True)


def test_an_epsilon_that_is_a_buffer_is_kept():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("epsilon", torch.tensor(1e-10))

        def forward(self, x):
            return (x * x + self.epsilon).log()

    model, x = Net().eval(), torch.zeros(2, 3)
    torch.testing.assert_close(converted(model, torch.randn(2, 3)).infer(x), model(x))


def test_the_positions_that_pooling_returns_survive_its_repair():
    model, x = Function(lambda x: F.max_pool2d(x, 2, return_indices=True)), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(converted(model, x).infer(x), model(x))


def test_a_sigmoid_inside_an_activation_is_left_for_the_runtime_to_fuse(tmp_path):
    converted(Function(lambda x: (F.silu(x), x * torch.sigmoid(1.702 * x))), torch.randn(2, 3))
    (path,) = tmp_path.rglob(OnnxSource.MODEL)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Sigmoid") == 2


def test_a_nan_shows_through_masked_attention():
    model = Function(lambda x: F.scaled_dot_product_attention(x, x, x.nan_to_num(), attn_mask=x[..., :3] != 7))
    x = torch.randn(2, 2, 3, 4)
    built = converted(model, x)
    x[0, 0, 1, 0] = torch.nan
    result = built.infer(x)
    assert result[0, 0].isnan().all()
    torch.testing.assert_close(result[1], model(x)[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("shape", "scale"), [((2, 3, 4), None), ((2, 2, 3, 4), -0.3)])
def test_attention_of_any_rank_scale_and_dtype(dtype, shape, scale):
    model = Function(lambda x: F.scaled_dot_product_attention(x, x.flip(-2), x, attn_mask=x[..., :3] > 0, scale=scale))
    x = torch.randn(shape, dtype=dtype)
    x[0, 0] = -1  # a query that sees no key
    limit = 1e-2 if dtype == torch.float16 else 1e-6
    torch.testing.assert_close(converted(model, x).infer(x), model(x), atol=limit, rtol=0)


class Head(nn.Module):
    """Two layers and a residual, of which `read` takes a part."""

    def __init__(self, read):
        super().__init__()
        self.read, self.first, self.second, self.norm = read, nn.Linear(4, 6), nn.Linear(6, 4), nn.LayerNorm(4)
        self.shift = nn.Parameter(torch.randn(1, 4))
        self.eval()

    def forward(self, x):
        return self.read(self.norm(x + self.shift + F.dropout(self.second(F.gelu(self.first(x))), training=False)))


@pytest.mark.parametrize(
    ("read", "rows"),
    [
        (lambda y: y[:, 0], 1),
        (lambda y: y[:, 2, :3], 1),
        (lambda y: y[..., -1, :], 1),
        (lambda y: y[:, 1:][:, 0], 5),
        (lambda y: y[..., 0], 5),
        (lambda y: (y[:, 0], y), 5),
        (lambda y: y[:, 0] + y[:, 1], 5),
        (lambda y: y.softmax(1)[:, 0], 5),
        (lambda y: F.layer_norm(y, (5, 4))[:, 0], 5),
    ],
)
def test_layers_run_only_on_the_rows_that_are_read(read, rows, tmp_path):
    model, x = Head(read), torch.randn(2, 5, 4)
    torch.testing.assert_close(converted(model, x).infer(x), model(x))
    (path,) = tmp_path.rglob(OnnxSource.MODEL)
    graph = onnx.load(path).graph
    (activation,) = (node.output[0] for node in graph.node if node.op_type == "Gelu")
    (shape,) = (value.type.tensor_type.shape for value in graph.value_info if value.name == activation)
    assert shape.dim[1].dim_value == rows


def test_a_weight_that_is_a_view_travels_without_the_rest_of_its_storage():
    class Measured(ONNXRuntimeBackend):
        def make_job(self, *arguments):
            job = super().make_job(*arguments)
            sizes.append(sum((job.folder / name).stat().st_size for name in job.inputs))
            return job

    model, whole, x, sizes = nn.Linear(8, 4).eval(), torch.randn(1000, 1000), torch.randn(2, 8), []
    model.weight = nn.Parameter(whole[500:504, 8:24:2])
    with jobs_here():
        built = built_directly(Measured(), model, x)
    torch.testing.assert_close(built.infer(x), model(x))
    assert sizes[0] < whole.nbytes / 10
