"""The application in this process, under uvicorn."""

from __future__ import annotations

import gc
import ipaddress
import signal
import socket
import sys

import uvicorn

from aitune.errors import AITuneError
from aitune_serve.app import create_app
from aitune_serve.settings import Settings


def serve(settings: Settings, host: str, port: int) -> None:
    # Bound now, so that a port in use is reported before the long load. It listens only once the model is warm.
    with _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        warn_if_open(settings, address)
        config = uvicorn.Config(create_app(settings), log_level="warning", lifespan="off", ws="none")
        # A full collection would otherwise walk every object of these libraries, and stall all requests meanwhile.
        gc.collect()
        gc.freeze()
        # uvicorn finishes the requests in flight, and then raises the signal again for this handler.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        listener.listen(config.backlog)
        announce(settings, address, port)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            gc.unfreeze()  # or Triton would list its frozen objects as leaks at exit


def _bound(host: str, port: int) -> socket.socket:
    # asyncio turns Nagle's algorithm off only for a socket that names TCP.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise AITuneError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port.") from None
    return listener


def warn_if_open(settings: Settings, host: str) -> None:
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not is_loopback and settings.api_key is None:
        print(f"Whoever reaches {host} can use this model. Set AITUNE_API_KEY to ask for a key.", file=sys.stderr)


def announce(settings: Settings, host: str, port: int) -> None:
    shown = f"[{host}]" if ":" in host else host
    print(f"Serving {settings.model_name!r} at http://{shown}:{port}", flush=True)
