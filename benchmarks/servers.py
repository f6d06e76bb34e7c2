"""Servers on loopback, a model and texts for them, and a client that costs little beside them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import random
import string
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers as hf

AITUNE = [sys.executable, "-m", "aitune"]
_WORDS = (
    "the a of and to in is was for on with as by at from water city music people year school river light house market "
    "train garden letter morning question number animal winter story small early green quiet open found made told kept"
)
WORDS = _WORDS.split()


def sentences(count: int, seed: int) -> list[str]:
    """Of 4 to 24 words."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(4, 24))) for _ in range(count)]


def save_random_bert(folder: Path, **sizes: int) -> str:
    torch.manual_seed(0)
    letters = [prefix + letter for prefix, letter in itertools.product(("", "##"), string.ascii_lowercase)]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters])
    hf.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}, model_max_length=512).save_pretrained(folder)
    hf.BertModel(hf.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(folder)
    return str(folder)


def tune(model: str, folder: Path, time_budget_s: float | None) -> Path:
    data, checkpoint = folder / "sentences.txt", folder / "model.ait"
    data.write_text("\n".join(sentences(256, seed=0)))
    budget = ["--time-budget", str(time_budget_s)] if time_budget_s else []
    subprocess.run([*AITUNE, "tune", model, "--data", data, "--output", checkpoint, *budget], check=True)
    return checkpoint


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[tuple[int, int]]:
    """The port and the process id of a server whose first line of output ends in its port."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            line = server.stdout.readline()
            if not line:
                raise RuntimeError(f"The server did not start: {command}")
            yield int(line.rpartition(":")[2]), server.pid
        finally:
            server.terminate()


def embedding_request(text: str) -> bytes:
    return json.dumps({"model": "model", "input": text}).encode()


class Connection:
    """HTTP/1.1 by hand, since a library's client would take more of the cores than the server does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> Connection:
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    def send(self, body: bytes, length: int | None = None, line: str = "POST /v1/embeddings") -> None:
        head = f"{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        self._writer.write(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)

    async def receive(self) -> tuple[int, bytes]:
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.partition(b"content-length:")[2].split()[0])
        return int(head.split()[1]), await self._reader.readexactly(length)

    def close(self) -> None:
        self._writer.close()
