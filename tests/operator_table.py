"""Common torch operators, and the values on which converted code tends to differ from eager.

An operator takes the inputs that it names:

    x, y    floats of shape (batch, 24)        i, j    integers of that shape; j is never 0
    mask    booleans of that shape             index   integers from 0 to 5, of shape (batch, 6)
"""

import functools
import inspect
import math

import torch
import torch.nn.functional as F
from torch import nn

BATCH, WIDTH = 4, 24  # wider than a vector register and no multiple of one, so kernels run both of their loops


@functools.cache
def weight(use, *shape):
    """One for each `use`: Inductor's freezing fails on a plain tensor that it folds in one place and not in another."""
    with torch.inference_mode(False):
        return (use + torch.linspace(0.3, 7.1, math.prod(shape))).sin().reshape(shape)


def rows(x):
    return x.reshape(-1, 4, 6)


def image(x):
    return x.reshape(-1, 2, 3, 4)


def heads(x):
    """Finite, since torch's own attention kernels disagree on a query that is not."""
    return image(x).nan_to_num().tanh()


def finite_or_nan(x):
    """For sums with weights of 0, where it is the kernel's choice whether an infinity stays one or becomes NaN."""
    return torch.where(x.isinf(), torch.nan, x)


def named(namespace, names):
    return [(name, getattr(namespace, name)) for name in names.split()]


def of_x(namespace, names):
    return {name: lambda x, op=op: op(x) for name, op in named(namespace, names)}


def of_x_and_y(names):
    return {name: lambda x, y, op=op: op(x, y) for name, op in named(torch, names)}


def of_i_and_j(names):
    return {f"{name} of integers": lambda i, j, op=op: op(i, j) for name, op in named(torch, names)}


def along_rows(names):
    return {f"{name} along rows": lambda x, op=op: op(x, 1) for name, op in named(torch, names)}


# Each value must be right in proportion to itself, however small: a logarithm or a division may come next.
EXACT = {
    **of_x(torch, "abs neg sign ceil floor round trunc frac sqrt rsqrt reciprocal square exp exp2 expm1"),
    **of_x(torch, "log log2 log10 log1p logit sigmoid tanh sinh cosh asin acos atan asinh acosh atanh erfc"),
    **of_x(torch, "isnan isinf isfinite isposinf isneginf signbit nan_to_num logical_not deg2rad"),
    **of_x(F, "relu relu6 leaky_relu hardtanh softplus softsign logsigmoid hardshrink softshrink"),
    **of_x_and_y("add sub mul div maximum minimum fmax fmin atan2 hypot copysign xlogy fmod heaviside"),
    **of_x_and_y("eq ne lt le gt ge logical_and logical_or logical_xor isclose remainder floor_divide"),
    **of_i_and_j("add sub mul div floor_divide remainder fmod maximum minimum bitwise_and bitwise_or bitwise_xor"),
    **of_i_and_j("eq lt"),
    **along_rows("amax amin argmax argmin max min prod cumprod any all count_nonzero"),
    "max": lambda x: x.max(),
    "min": lambda x: x.min(),
    "argmax": lambda x: x.argmax(),
    "amax of two axes": lambda x: rows(x).amax((1, 2), keepdim=True),
    "amax along columns": lambda x: rows(x).amax(1),
    "aminmax": lambda x: tuple(x.aminmax(dim=1)),
    "add a tiny number": lambda x: x + 1e-9,
    "add a tiny number to a scalar": lambda x: 1e-9 + x[0, 0],
    "subtract a tiny number": lambda x: x - 1e-12,
    "multiply by almost 1": lambda x: (x * 1.000005 == x, x / 0.999995 == x),
    "add with alpha": lambda x, y: torch.add(x, y, alpha=2),
    "rsub": lambda x: 1 - x,
    "log with epsilon": lambda x: (x * x + 1e-9).log(),
    "log of sigmoid": lambda x: x.clamp(-80, -1).sigmoid().log(),
    "pow": lambda x: (x**2, x**3, x**0.5, x**-1, 2**x),
    "pow of tensors": lambda x, y: x**y,
    "div, floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div, trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "floor_divide by a number": lambda x: x // 0.1,
    "remainder by a number": lambda x: (x % 0.75, 2 % x, x.clone().remainder_(-0.75)),
    "div of integers, floor": lambda i, j: torch.div(i, j, rounding_mode="floor"),
    "div of integers, trunc": lambda i, j: torch.div(i, j, rounding_mode="trunc"),
    "div of integers by a number": lambda i: (torch.div(i, 1000, rounding_mode="floor"), i // -7, i % 1000, i % -7),
    "div of integers by a size": lambda i: (i // i.shape[0], i % i.shape[0], i // 2.5),
    "div of narrow integers": lambda i: (i.int() // 7, i.int() % -7),
    "pow of integers": lambda i: (i % 2**31) ** 2,
    "abs, neg and sign of integers": lambda i: (i.abs(), -i, i.sign()),
    "clamp of integers": lambda i: (i.clamp(-5, 2**40 + 1), i.clamp(min=0)),
    "sum of integers": lambda i: (i.sum(1), i.cumsum(1)),
    "max of integers": lambda i: (i.amax(1), i.amin(1), i.argmax(1)),
    "shifts": lambda i: (i << 2, i >> 3),
    "bitwise_not": lambda i, mask: (~i, ~mask),
    "casts": lambda x, i, mask: (x.bool(), i.float(), i.bool(), mask.float(), x.nan_to_num().clamp(-99, 99).long()),
    "sum of booleans": lambda mask: (mask.sum(1), mask.cumsum(1), mask.any(1), mask.all(1)),
    "clamp": lambda x: (x.clamp(-1, 2), x.clamp(min=1e-12), x.clamp(max=0)),
    "clamp twice": lambda x: (x.clamp(-2, -1).clamp(1, 2), x.abs().clamp(-2.0, -1.0).clamp(1.0, 2.0)),
    "relu and clamp": lambda y: (y.relu().clamp(-2, -1), y.abs().clamp(-2, -1).relu(), y.clamp(2, 1)),
    "casts there and back": lambda x: (x.nan_to_num().clamp(-99, 99).int().float(), x.bool().float()),
    "clamp by tensors": lambda x, y: x.clamp(y, y + 1),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "prelu": lambda x: F.prelu(image(x), weight(1, 2)),
    "softplus with beta": lambda x: F.softplus(x, beta=2, threshold=5),
    "softmax": lambda x: x.softmax(1),
    "softmin": lambda x: F.softmin(x, 1),
    "masked softmax": lambda x, mask: x.masked_fill(mask, -torch.inf).softmax(1),
    "where": lambda x, y, mask: torch.where(mask, x, y),
    "masked_fill": lambda x, mask: x.masked_fill(mask, -1e9),
    "norm 1": lambda x: x.norm(1, dim=1),
    "norm 2": lambda x: x.norm(dim=1),
    "norm inf": lambda x: x.norm(torch.inf, dim=1),
    "normalize": lambda x: F.normalize(x),
    "rms_norm": lambda x: F.rms_norm(x, (WIDTH,), weight(2, WIDTH), 1e-8),
    "rms by hand": lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-9) * weight(3, WIDTH),
    "sort": lambda x: (x.sort(1).values, x.sort(1, descending=True).values),
    "stable argsort": lambda x: x.argsort(dim=1, stable=True),
    "topk": lambda x: (x.topk(1).values, x.topk(3).values, x.topk(3, largest=False).values),
    "max_pool1d": lambda x: F.max_pool1d(rows(x), 2),
    "max_pool2d": lambda x: (F.max_pool2d(image(x), 3, 2, 1), F.max_pool2d(image(x), 2, ceil_mode=True)),
    "max_pool2d, dilated": lambda x: F.max_pool2d(image(x), 2, 1, dilation=2),
    "pad and max_pool2d": lambda x: F.max_pool2d(F.pad(image(x), (1, 1, 1, 1)), 2),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(image(x), 1),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "stack": lambda x, y: torch.stack([x, y], 2),
    "split": lambda x: x.split(10, 1),
    "chunk": lambda x: x.chunk(3, 1),
    "unbind": lambda x: image(x).unbind(1),
    "slice": lambda x: (x[:, 1::5], x[:, -1], x.narrow(1, 2, 3)),
    "permute": lambda x: image(x).permute(0, 3, 1, 2).flatten(1),
    "expand": lambda x: x[:, None].expand(-1, 2, -1),
    "repeat": lambda x: x.repeat(1, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(-5, 1),
    "tril": lambda x: rows(x).tril(),
    "triu": lambda x: rows(x).triu(1),
    "diagonal": lambda x: (rows(x).diagonal(0, 1, 2), rows(x).diagonal(3, -2, -1), rows(x).diagonal(-1, 2, 1)),
    "unfold": lambda x: x.unfold(1, 4, 3),
    "im2col": lambda x: F.unfold(image(x), 2),
    "pad": lambda x: F.pad(x, (1, 2), value=-1.0),
    "pad, reflect": lambda x: F.pad(rows(x), (2, 1), "reflect"),
    "pad, replicate": lambda x: F.pad(rows(x), (2, 1), "replicate"),
    "pad, circular": lambda x: F.pad(rows(x), (2, 1), "circular"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x.reshape(-1, 4, 2, 3), 2),
    "interpolate, nearest": lambda x: F.interpolate(image(x), (5, 7)),
    "diff": lambda x: x.diff(),
    "outer": lambda x, y: x[:, :3, None] * y[:, None, :3],
    "gather": lambda x, index: x.gather(1, index),
    "index_select": lambda x, index: x.index_select(1, index[0]),
    "indexing": lambda x, index: x[:, index[0] - 3],
    "embedding": lambda index: F.embedding(index, weight(4, 6, 3)),
    "one_hot": lambda index: F.one_hot(index, 6),
    "scatter": lambda x, index: x.scatter(1, index, 2.0),
    "index_fill": lambda x, index: x.index_fill(1, index[0], 2.0),
    "isin": lambda i, index: torch.isin(i, index[0, :3]),
    "scatter_reduce, amax": lambda x, y, index: x.scatter_reduce(1, index, y[:, :6], "amax"),
    "scatter_reduce, amin of the sources": lambda x, y, index: x.scatter_reduce(
        1, index, y[:, :6], "amin", include_self=False
    ),
}

# These add terms of both signs, so their rounding errors are in proportion to the largest term.
SUMS = {
    **along_rows("sum mean cumsum nansum logsumexp logcumsumexp log_softmax std"),
    **of_x_and_y("logaddexp logaddexp2"),
    "var": lambda x: x.var(1),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "linear": lambda x: F.linear(x, weight(5, 5, WIDTH), weight(6, 5)),
    "linear and relu": lambda x: F.linear(x, weight(7, 5, WIDTH), weight(8, 5)).relu(),
    "matmul": lambda x, y: rows(x) @ rows(y).transpose(1, 2),
    "einsum": lambda x, y: torch.einsum("bij,bik->bjk", rows(x), rows(y)),
    "conv1d": lambda x: F.conv1d(rows(x), weight(9, 3, 4, 3), padding=1),
    "conv2d": lambda x: F.conv2d(image(x), weight(10, 16, 2, 2, 2)),
    "conv2d and relu": lambda x: F.conv2d(image(x), weight(11, 16, 2, 2, 2), weight(12, 16)).relu(),
    "conv2d and relu6": lambda x: F.relu6(F.conv2d(image(x), weight(13, 16, 2, 2, 2), weight(14, 16))),
    "conv2d and clamp": lambda x: F.conv2d(image(x), weight(40, 16, 2, 2, 2)).clamp(-1, 1),
    "conv2d and max_pool2d": lambda x: F.max_pool2d(F.conv2d(image(x), weight(15, 16, 2, 2, 2), weight(16, 16)), 2),
    "conv_transpose1d": lambda x: F.conv_transpose1d(rows(x), weight(17, 3, 4, 3).transpose(0, 1), stride=2),
    "avg_pool1d": lambda x: F.avg_pool1d(rows(x), 3, 2, 1),
    "avg_pool2d": lambda x: F.avg_pool2d(image(x), 2, ceil_mode=True),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(image(x), 1),
    "batch_norm": lambda x: F.batch_norm(image(x), weight(18, 2), weight(19, 2).abs(), weight(20, 2), weight(21, 2)),
    "interpolate, bilinear": lambda x: F.interpolate(finite_or_nan(image(x)), (6, 8), mode="bilinear"),
    "scatter_add": lambda x, y, index: x.scatter_add(1, index, y[:, :6]),
    "scatter_reduce, mean": lambda x, y, index: x.scatter_reduce(1, index, y[:, :6], "mean"),
    "scatter_reduce, mean of the sources": lambda x, y, index: x.scatter_reduce(
        1, index, y, "mean", include_self=False
    ),
    "index_add": lambda x, y, index: x.index_add(1, index[0], y[:, :6]),
    "index_put, accumulating": lambda x, y, index: x[0].index_put((index[0],), y[0, :6], accumulate=True),
    "mse_loss": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "smooth_l1_loss": lambda x, y: F.smooth_l1_loss(x, y, reduction="none"),
    "cross_entropy": lambda x, index: F.cross_entropy(x, index[:, 0], reduction="none"),
    "binary_cross_entropy_with_logits": lambda x, mask: F.binary_cross_entropy_with_logits(
        x, mask.float(), reduction="none"
    ),
    "pairwise_distance": lambda x, y: F.pairwise_distance(x, y),
}

# Their results are of the order of 1, or else the input itself, and every library approximates them to about 1e-6.
BOUNDED = {
    **of_x(torch, "sin cos tan erf"),
    **of_x(F, "gelu silu mish elu selu celu hardsigmoid hardswish tanhshrink glu"),
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "layer_norm": lambda x: F.layer_norm(x, (WIDTH,), weight(22, WIDTH), weight(23, WIDTH)),
    "layer_norm of a sum": lambda x, y: F.layer_norm(rows(x) + rows(y) / 4, (6,), weight(24, 6), weight(25, 6)),
    "group_norm": lambda x: F.group_norm(image(x), 1, weight(26, 2), weight(27, 2)),
    "instance_norm": lambda x: F.instance_norm(image(x)),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    "attention": lambda x, y: F.scaled_dot_product_attention(heads(x), heads(x), image(y).tanh()),
    "causal attention": lambda y: F.scaled_dot_product_attention(*[heads(y)] * 3, is_causal=True),
    "masked attention": lambda y, mask: F.scaled_dot_product_attention(*[heads(y)] * 3, attn_mask=image(mask)[..., :3]),
}

OPERATORS = EXACT | SUMS | BOUNDED


class Operators(nn.Module):
    """The operators of these names in one module, so that one build serves them all."""

    def __init__(self, names):
        super().__init__()
        self.names = list(names)
        self.eval()

    def forward(self, x, y, i, j, mask, index):
        inputs = {"x": x, "y": y, "i": i, "j": j, "mask": mask, "index": index}
        results = {}
        for name in self.names:
            wanted = inspect.signature(OPERATORS[name]).parameters
            result = OPERATORS[name](**{key: inputs[key] for key in wanted if key in inputs})
            results[name] = list(result) if isinstance(result, tuple) else [result]
        return results


def edge_inputs():
    """The module's arguments, for each kind of value."""
    random = torch.Generator().manual_seed(0)
    shape = (BATCH, WIDTH)

    def normal():
        return torch.randn(shape, generator=random)

    def integers(limit):
        return torch.randint(-limit, limit + 1, shape, generator=random)

    def sprinkled(*values):
        """At the start of the first row, amid the second and at the end of the third. The last has none."""
        x = normal()
        x[0, 0], x[1, 7], x[1, 13], x[2, -1] = values * (4 // len(values))
        return x

    def inputs(x, y, limit=50, **others):
        i, j = integers(limit), integers(min(limit, 5000))
        mask, index = normal() > 0, torch.randint(6, (BATCH, 6), generator=random)
        return {"x": x, "y": y, "i": i, "j": j.masked_fill(j == 0, 3), "mask": mask, "index": index} | others

    zeros, inf = torch.zeros(shape), math.inf
    return {
        "ordinary values": inputs(normal(), normal()),
        "zeros": inputs(zeros, zeros, 0, mask=zeros.bool(), index=torch.zeros(BATCH, 6, dtype=torch.long)),
        "some zeros": inputs(normal().relu(), -normal().relu(), 1, mask=~zeros.bool()),
        "repeats": inputs(integers(5) / 2, integers(2) / 2, 2),
        "NaN": inputs(sprinkled(math.nan), sprinkled(math.nan).flip(0)),
        "infinities": inputs(sprinkled(inf, -inf), sprinkled(inf, -inf).flip(0)),
        "confident logits": inputs(normal() * 25, normal() * 25, 2**26),
        "large values": inputs(normal() * 1e4, normal() * 1e4, 2**33),
        "huge values": inputs(normal() * 1e12, normal() * 1e12, 2**56),
        "a large mean": inputs(normal() + 300, normal() - 300),
        "small values": inputs(normal() * 1e-5, normal() * 1e-5),
        "tiny values": inputs(normal() * 1e-12, normal() * 1e-12),
    }


def differences(name, inputs, expected, actual):
    """Where an operator's results differ from eager's, as text."""
    found = []
    for want, got in zip(expected, actual, strict=True):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            found.append(f"{got.dtype} {tuple(got.shape)} for {want.dtype} {tuple(want.shape)}")
            continue
        if want.is_floating_point():
            wrong = ~torch.isclose(got, want, rtol=1e-4, atol=_absolute_error(name, inputs, want), equal_nan=True)
            if name == "gelu":  # on some processors eager's fp32 kernel gives NaN for infinity, and its others do not
                wrong &= ~(inputs["x"].isposinf() & got.isposinf())
        else:
            wrong = got != want
        if wrong.any():
            found.append(f"{got[wrong][0].item()} for {want[wrong][0].item()}, in {int(wrong.sum())} places")
    return found


def _absolute_error(name, inputs, want):
    if name in EXACT:
        return 1e-36  # libraries may flush the numbers below about 1e-38 to zero
    if name in BOUNDED:
        return 1e-4
    return 1e-5 * max(float(tensor.nan_to_num(0, 0, 0).abs().max()) for tensor in (want, inputs["x"]))
