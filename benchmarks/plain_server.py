"""The peer of `aitune serve`: the eager model behind a plain FastAPI route. Its argument is the model's name."""

import socket
import sys
import threading
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer


class Request(BaseModel):
    input: str


def main() -> None:
    model, app, lock = SentenceTransformer(sys.argv[1]), FastAPI(), threading.Lock()

    @app.post("/v1/embeddings")
    def embed(request: Request) -> dict[str, Any]:
        # In turn, which is the peer's best setting: eager calls from many threads slow each other down.
        with lock:
            vector = model.encode(request.input, show_progress_bar=False)
        return {"data": [{"embedding": vector.tolist()}]}

    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(128)
        print(f"Serving at :{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
