"""A failure of compiled code names its cause, whichever torch runs it."""

import os

import pytest
import torch

from aitune_backend_inductor.causes import with_cause
from aitune_backend_inductor.torch_private import compile_package, open_package
from support import Function

RAISED = "run_func_( container_handle_ ) API call failed at model_container_runner.cpp, line 144"
IN_AN_OPERATOR = """[E1226 07:22:51.871 shim_common.cpp:460] Exception in aoti_torch: the operator's cause
frame #0: c10::ThrowEnforceNotMet
Error: aoti_torch_empty_strided(2, &buf0_handle) API call failed at wrapper.cpp, line 643
"""
ON_LOADING = "Error: CUDA error: out of memory\n"


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        (ON_LOADING + IN_AN_OPERATOR, "the operator's cause"),
        (IN_AN_OPERATOR + ON_LOADING, "CUDA error: out of memory"),
        ("", "the compiled code printed the cause to stderr"),
    ],
)
def test_the_cause_is_the_last_one_printed(capfd, printed, cause):
    os.write(2, printed.encode())
    assert str(with_cause(RuntimeError(RAISED))) == f"{cause} ({RAISED})"
    plain = RuntimeError("it explains itself")
    assert with_cause(plain) is plain


@pytest.mark.slow
def test_compiled_code_that_runs_out_of_memory_says_so(capfd, tmp_path):
    x, sizes = torch.randn(8, 2), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Function(lambda x: (x @ x.T) @ x), (x,), dynamic_shapes=sizes)
    compile_package(program, tmp_path / "model.pt2", {})
    run = open_package(tmp_path / "model.pt2", x.device)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        run([torch.zeros(1 << 23, 2)])
    torch.testing.assert_close(run([x]), [(x @ x.T) @ x])
