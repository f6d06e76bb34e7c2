import json
import sys
import textwrap

import pytest

from aitune._builtin.cli import main
from support import run_python

SCRIPT = """
import sys
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
if __name__ == "__main__":
    with torch.no_grad():
        for _ in range(3):
            print(model(torch.randn(2, 8)).sum().item())
    print(sys.argv)
    sys.exit(int(sys.argv[-1]))
"""

# The command, with a plugin's choice of strategy so that no timing decides.
COMMAND = """
import json, sys
from aitune import hookimpl
from aitune._builtin.cli import main
from aitune.plugin import plugin_manager
from aitune.torch import jit
from aitune.torch.backend import TorchEagerBackend
from support import forced

class Choice:
    @hookimpl(tryfirst=True)
    def aitune_select_strategy(self):
        return forced(TorchEagerBackend())

plugin_manager().register(Choice())
try:
    sys.exit(main(sys.argv[1:]))
finally:
    cached = [graph.cached for report in jit.reports() for _, graph in report.graphs()]
    print(json.dumps([jit.stats()["tuned"], cached]), file=sys.stderr)
"""


@pytest.mark.slow
def test_an_unchanged_script_gives_the_same_answers_and_starts_tuned_the_second_time(tmp_path, capsys, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setattr("sys.argv", ["script.py", "--inspect", "7"])
    with pytest.raises(SystemExit):
        exec(SCRIPT, {"__name__": "__main__"})
    expected = capsys.readouterr().out
    for cached in (False, True):
        done = run_python(COMMAND, "run", "script.py", "--inspect", "7", check=False)
        assert (done.returncode, done.stdout) == (7, expected), done.stderr
        assert json.loads(done.stderr.splitlines()[-1]) == [3, [cached]]


def test_inspect_writes_its_report_even_if_the_script_fails(tmp_path, capsys, monkeypatch):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "beside_the_script.py").write_text("import torch\nmodel = torch.nn.Linear(2, 2)")
    script = """
        import os, torch
        from beside_the_script import model
        os.chdir("app")
        model(torch.ones(2))
        raise OSError("mine")
    """
    (tmp_path / "app" / "script.py").write_text(textwrap.dedent(script))
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["run", "--inspect", "report.html", "app/script.py"]) == 1
    errors = capsys.readouterr().err
    assert "OSError: mine" in errors and "_cli" not in errors
    assert "torch.nn.modules.linear.Linear" in (tmp_path / "report.html").read_text()


def test_a_missing_script_is_named(capsys):
    assert main(["run", "absent.py"]) == 1
    assert "no script 'absent.py'" in capsys.readouterr().err
