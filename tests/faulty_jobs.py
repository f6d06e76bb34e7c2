"""Compile jobs that go wrong, and one that describes its process."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil


def segfault(folder, marker):
    ctypes.string_at(0)


def fail(folder, marker):
    raise ValueError("bad graph")


def sleep(folder, marker):
    child = subprocess.Popen(["sleep", "1000"])
    Path(f"{marker}.new").write_text(str(child.pid))
    Path(f"{marker}.new").rename(marker)
    time.sleep(1000)


def describe(folder, marker):
    is_warm = "torch._dynamo" in sys.modules
    torch = sys.modules.get("torch")
    facts = {"is_warm": is_warm, "threads": torch and torch.get_num_threads(), "folder": str(folder)}
    facts |= {"server": psutil.Process().parent().ppid(), "variable": os.environ.get("FOR_THE_JOB")}
    print(json.dumps({**facts, "earlier_jobs": getattr(sys, "jobs_run", 0)}))
    sys.jobs_run = 1
