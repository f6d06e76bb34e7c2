"""`aitune run`."""

from __future__ import annotations

import argparse
import sys
import traceback
import types
from pathlib import Path

from aitune._base.text import printable
from aitune._builtin.jit import switch
from aitune._builtin.jit.settings import JITMode


def run(options: argparse.Namespace) -> int:
    script = Path(options.script).absolute()
    if not script.is_file():
        raise FileNotFoundError(f"There is no script {options.script!r}.")
    report = None if options.inspect is None else Path(options.inspect).absolute()  # the script may change folder
    if report and report.is_dir():
        raise IsADirectoryError(f"--inspect takes the name of the file to write, and {report} is a folder.")
    sys.argv = [options.script, *options.arguments]
    sys.path[:1] = [str(script.resolve().parent)]
    # Not runpy, which rewrites argv[0] and takes the module away while the script's threads may still need it.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(script)
    switch.start(JITMode.INSPECT if report else None)
    try:
        exec(compile(script.read_bytes(), str(script), "exec", dont_inherit=True), vars(main))
    except Exception as error:
        # The script's own failure, shown as Python would show it.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        if report:
            _tell(f"Wrote {switch.save_report(report, script.name)}")
    return 0


def _tell(line: str) -> None:
    print(f"[aitune] {printable(line)}", file=sys.stderr)
