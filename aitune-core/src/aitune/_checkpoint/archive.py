"""The zip file: a manifest, and the files that it lists with their sizes and hashes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, Any

from aitune._base.files import CHUNK, file_sha256
from aitune._base.text import summary
from aitune._checkpoint.storage import Location
from aitune.errors import AITuneError, CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"

# Far beyond any real checkpoint. They bound what a damaged file can make a load allocate.
MAX_MANIFEST_BYTES = 32 << 20
MAX_NESTING = 128
MAX_FILES = 100_000
# Archives are written uncompressed. One that was repacked may grow this much, and no more.
MAX_EXPANSION, _SMALL = 20, 64 << 20


def write_archive(path: Path, contents: Path, manifest: dict[str, Any]) -> tuple[str, str]:
    """Pack every file under `contents`, and add the manifest to both. Returns the checkpoint's id and its sha256.

    Hashing takes as long as copying, so two threads do it meanwhile: one for the members, one for the whole.
    """
    members = {file.relative_to(contents).as_posix(): file for file in sorted(contents.rglob("*")) if file.is_file()}
    whole = hashlib.sha256()
    with path.open("wb") as target, path.open("rb", buffering=0) as written, _helper() as own, _helper() as follower:

        def hash_up_to(end: int) -> None:
            while chunk := written.read(min(CHUNK, end - written.tell())):
                whole.update(chunk)

        def follow() -> Future[None]:
            target.flush()  # a member's header is rewritten when it ends, and nothing before it changes again
            return follower.submit(hash_up_to, target.tell())

        digests, followed = own.map(file_sha256, members.values()), []
        with zipfile.ZipFile(target, "w") as archive:
            for name, file in members.items():
                with file.open("rb") as source, archive.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member, CHUNK)
                followed.append(follow())
            files = {
                name: {"sha256": digest, "size": file.stat().st_size}
                for (name, file), digest in zip(members.items(), digests, strict=True)
            }
            text = json.dumps({"format": FORMAT, **manifest, "files": files}, allow_nan=False).encode()
            _parse(text)  # what could not be read again is not written
            archive.writestr(MANIFEST, text)
        followed.append(follow())
        (contents / MANIFEST).write_bytes(text)
        os.fsync(target.fileno())
        for step in followed:
            step.result()
    return _id_of(text), whole.hexdigest()


@contextlib.contextmanager
def _helper() -> Iterator[ThreadPoolExecutor]:
    """One thread. An error or Ctrl-C does not wait for the work that it has not begun."""
    pool = ThreadPoolExecutor(1, "aitune-hash")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _id_of(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:16]


def _parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    manifest = json.loads(text)
    level = [manifest]
    for _ in range(MAX_NESTING):
        parts = (part for item in level for part in (item.values() if isinstance(item, dict) else item))
        level = [part for part in parts if isinstance(part, (dict, list))]
    if level or not isinstance(manifest, dict):
        raise ValueError(f"its manifest is no JSON object of at most {MAX_NESTING} levels")
    return manifest


def sums_line(digest: str, name: str) -> str:
    """As `sha256sum` writes it, escapes included."""
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n")
    return ("\\" if escaped != name else "") + f"{digest}  {escaped}\n"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever a file's contents make the reader raise becomes one error that names the file."""
    try:
        yield
    except (AITuneError, PermissionError, MemoryError):
        raise
    except Exception as error:
        cause = f"its manifest lacks {error}" if isinstance(error, KeyError) else summary(error)
        raise CheckpointError(f"{path} is damaged, truncated or not a checkpoint: {cause}") from error


class Archive:
    """An open checkpoint whose manifest has been read. It stays the same file if another is saved over it."""

    def __init__(self, location: Location, file: IO[bytes]) -> None:
        self.location, self.path, self._file = location, location.archive, file
        self._expected = self._read_sums()
        with reading(self.path):
            self._zip = zipfile.ZipFile(file)
            with self._zip.open(MANIFEST) as member:
                self.text = member.read(MAX_MANIFEST_BYTES + 1)
            self.manifest, self.id = _parse(self.text), _id_of(self.text)
            self._check_format()
            self.files: dict[str, dict[str, Any]] = self.manifest["files"]
            self._check_members()

    def _read_sums(self) -> str | None:
        if not self.location.sums.exists():
            return None
        with self.location.sums.open("rb") as file:
            raw = file.read(1 << 20)
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
        lines = re.findall(r"^\s*\\?([0-9a-fA-F]{64})[ \t]+\*?(.*?)\s*$", text, re.MULTILINE)
        # A single line is this archive's even under another name: the two files were renamed together.
        named = [digest for digest, name in lines if len(lines) == 1 or PurePosixPath(name).name == self.path.name]
        if not named:
            raise CheckpointError(
                f"{self.location.sums} holds no sha256 sum for {self.path.name}. Copy it again, or remove it."
            )
        return str(named[0]).lower()

    def _check_format(self) -> None:
        version = self.manifest["format"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format, {version!r:.40}, is no version number")
        if version > FORMAT:
            raise CheckpointError(
                f"{self.path} has format {version}, and this release reads formats up to {FORMAT}. Upgrade aitune-core."
            )

    def _check_members(self) -> None:
        members = [member for member in self._zip.infolist() if not member.is_dir()]
        sizes = {member.filename: member.file_size for member in members if member.filename != MANIFEST}
        if len(members) > MAX_FILES or len(members) != len(sizes) + 1:
            raise ValueError(f"it has more than {MAX_FILES} members, or two of one name")
        for name in [*sizes, *self.files]:
            if any(part in ("", ".", "..") for part in name.split("/")) or "\\" in name or "\0" in name:
                raise CheckpointError(f"{self.path} is refused: the path of its member {name!r} leaves its folder.")
        for name in sizes.keys() ^ self.files.keys():
            raise ValueError(f"{name!r} is {'not in its manifest' if name in sizes else 'missing'}")
        for name, size in sizes.items():
            if size != self.files[name]["size"]:
                raise ValueError(f"{name!r} unpacks to {size} bytes, but declares {self.files[name]['size']!r:.40}")
        self.size = sum(sizes.values())
        if self.size > max(_SMALL, MAX_EXPANSION * os.fstat(self._file.fileno()).st_size):
            raise ValueError(f"it unpacks to {self.size} bytes, over {MAX_EXPANSION} times its own size")

    @property
    def has_sums(self) -> bool:
        return self._expected is not None

    def check_sums(self) -> None:
        """Compare the whole file with its sums file. It reads by position, so it can run beside `check_members`."""
        state, offset = hashlib.sha256(), 0
        while self.has_sums and (chunk := os.pread(self._file.fileno(), CHUNK, offset)):
            state.update(chunk)
            offset += len(chunk)
        if self.has_sums and state.hexdigest() != self._expected:
            raise CheckpointError(
                f"{self.path} does not match the sha256 checksum in {self.location.sums.name}: one of them is damaged, "
                "or they come from different saves. Copy both again."
            )

    def check_members(self, unpack_into: Path | None = None) -> None:
        """Compare each member with its hash in the manifest, and unpack it on the way if asked."""
        for name, declared in self.files.items():
            with contextlib.ExitStack() as stack:
                target = None
                if unpack_into:
                    (unpack_into / name).parent.mkdir(parents=True, exist_ok=True)
                    target = stack.enter_context((unpack_into / name).open("wb"))
                state = hashlib.sha256()
                for chunk in self._chunks(name):
                    state.update(chunk)
                    if target:
                        target.write(chunk)
            if state.hexdigest() != declared.get("sha256"):
                raise CheckpointError(f"{self.path} is damaged: {name!r} does not match its sha256 hash.")
        if unpack_into:
            (unpack_into / MANIFEST).write_bytes(self.text)

    def _chunks(self, name: str) -> Iterator[bytes]:
        # zipfile stops at the size in the directory, which has been compared with the manifest's.
        with reading(self.path), self._zip.open(name) as member:
            while chunk := member.read(CHUNK):
                yield chunk
