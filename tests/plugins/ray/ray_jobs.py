"""Code for the cluster's nodes to run."""

import os
import signal
import time
from importlib import metadata
from pathlib import Path

import psutil


def reverse(folder):
    print(f"version {metadata.version('ray_jobs')} works in {folder}")
    (folder / "out").write_bytes((folder / "in").read_bytes()[::-1])
    (folder / "empty.out").write_bytes((folder / "empty.in").read_bytes())


def hang_once(folder, signal_file):
    """Tells the test which worker holds it, and waits to be killed. A second attempt succeeds."""
    if not Path(signal_file).exists():
        print("the first attempt")
        time.sleep(1)  # for the line to reach the tuning host
        _watcher, _server, worker, *_ = psutil.Process().parents()
        Path(signal_file + ".new").write_text(f"{worker.pid} {os.getpid()} {folder}")
        os.rename(signal_file + ".new", signal_file)
        time.sleep(600)
    (folder / "out").write_text("the second attempt")


def stay_on_loopback():
    """A Serve replica listens on every interface for other deployments, and has no setting for that."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def crash(folder):
    os.kill(os.getpid(), signal.SIGSEGV)
