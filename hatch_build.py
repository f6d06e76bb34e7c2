"""Builds the root distribution, which stands for a working set of members.

The members are on no index. From a checkout, the wheel therefore requires them by path or git URL.
An sdist is unpacked in a folder that will not last, so a wheel built from one holds their sources instead.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent
BUNDLING = (ROOT / "PKG-INFO").exists()


def _read(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


_SETS = _read(ROOT)["tool"]["aitune"]
# Each wanted member, with the root's extra that asks for it, or "" for the default set.
WANTED = [
    (extra, Requirement(text)) for extra, texts in {"": _SETS["members"], **_SETS["extras"]}.items() for text in texts
]
MEMBERS = {wanted.name: _read(ROOT / wanted.name)["project"] for _, wanted in WANTED}


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip()


def _location(member: str) -> str:
    cloned_by_pip = (ROOT / ".git").exists() and any(
        p.startswith(("pip-req-build-", "pip-install-")) for p in ROOT.parts
    )
    if not cloned_by_pip:
        return (ROOT / member).as_uri()
    # pip caches this wheel and deletes the clone, so point at where the clone came from. pip 23 needs a host.
    origin = _git("remote", "get-url", "origin").replace("file:///", "file://localhost/")
    return f"git+{origin}@{_git('rev-parse', 'HEAD')}#subdirectory={member}"


def _needs(wanted: Requirement) -> list[Requirement]:
    if not BUNDLING:
        # Without its extras too, or pip 23 looks on an index for a member that another member requires.
        return [Requirement(f"{name} @ {_location(wanted.name)}") for name in (wanted.name, wanted)]
    project = MEMBERS[wanted.name]
    texts = [*project["dependencies"], *(t for extra in wanted.extras for t in project["optional-dependencies"][extra])]
    return [need for need in map(Requirement, texts) if need.name not in MEMBERS]


def _for_extra(need: Requirement, extra: str) -> str:
    if not extra:
        return str(need)
    condition, need.marker = need.marker, None
    return f"{need} ; extra == '{extra}'" + (f" and ({condition})" if condition else "")


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        # Requirements are added to the wheel alone: an sdist's metadata must hold no path.
        metadata["dependencies"] = []
        metadata["optional-dependencies"] = {extra: [] for extra in _SETS["extras"]}
        bundled = list(MEMBERS.values()) if BUNDLING else []
        metadata["entry-points"] = {}
        for project in bundled:
            for group, targets in project.get("entry-points", {}).items():
                metadata["entry-points"].setdefault(group, {}).update(targets)
        metadata["scripts"] = {name: target for p in bundled for name, target in p.get("scripts", {}).items()}


class Build(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        needs = [_for_extra(need, extra) for extra, wanted in WANTED for need in _needs(wanted)]
        build_data["dependencies"] += dict.fromkeys(needs)
        for member in MEMBERS if BUNDLING else ():
            build_data["force_include"].update({str(path): path.name for path in (ROOT / member / "src").iterdir()})
