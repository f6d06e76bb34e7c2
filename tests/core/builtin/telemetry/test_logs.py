import ctypes
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

import aitune.torch as ait
from aitune.utils import control_output, setup_logging
from support import Snapshot, forced, mlp, trials, tuned

X = torch.randn(2, 8)
LINES = ("from print", "from stderr", "from C", "from logging")


class Noisy(Snapshot):
    def build(self, *args):
        print(LINES[0])
        print(LINES[1], file=sys.stderr)
        ctypes.CDLL(None).puts(LINES[2].encode())
        logging.getLogger("some.compiler").warning(LINES[3])
        return super().build(*args)


@pytest.mark.parametrize(("value", "shown"), [("", False), ("0", False), ("1", True), ("True", True), ("YES", True)])
def test_build_output_goes_to_the_log_and_on_request_to_the_console(value, shown, monkeypatch, capfd):
    monkeypatch.setenv("AITUNE_CONSOLE_OUTPUT", value)
    log = Path(trials(tuned(mlp(), X, Noisy()))["Snapshot"].log_file)
    console = "".join(capfd.readouterr())
    assert log.name == "build.log" and log.is_relative_to(ait.config.cache_dir)
    assert all(line in log.read_text() and (line in console) == shown for line in LINES)


def test_the_console_comes_back_after_a_failure(tmp_path, capfd):
    def fail():
        os.write(1, b"inside")
        raise KeyError

    with pytest.raises(KeyError), control_output(log_file="logs/own.log"):
        fail()
    os.write(1, b"outside")
    assert capfd.readouterr().out == "outside" and (tmp_path / "logs" / "own.log").read_text() == "inside"


def test_setup_logging_sends_progress_to_a_file_once(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    try:
        for _ in range(2):
            setup_logging(format_string="%(levelname)s|%(message)s", log_file="run.log", capture_warnings=False)
        tuned(mlp(), X)
    finally:
        for handler in logging.root.handlers:
            handler.close()
    assert (tmp_path / "run.log").read_text().count("INFO|Tuning Sequential\n") == 1


@pytest.mark.parametrize("name", ["<i>x</i>", "=1+1", "[bold]x[/bold]", "../../x", "\x1b[2Jx"])
def test_a_name_stays_text_on_the_terminal_and_inside_the_cache(name, tmp_path, capfd):
    ait.config.progress = True
    report = ait.tune(ait.Module(mlp(), name, forced(Snapshot())), X)
    for text in (str(report), capfd.readouterr().err):
        assert name.replace("\x1b", "\\x1b") in text and "\x1b" not in text
    (log,) = tmp_path.rglob("build.log")
    assert log.parents[2] == ait.config.cache_dir / "builds"
