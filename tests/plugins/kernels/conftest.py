import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The CPU stands for Triton's interpreter. A process either interprets kernels or compiles them."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("kernels are compiled where there is a GPU")
    return request.param
