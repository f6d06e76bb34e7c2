"""`aitune show` and `aitune verify`."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from aitune._builtin.cli.text import say, size_text
from aitune._checkpoint import folder
from aitune._checkpoint.archive import Archive, reading
from aitune._checkpoint.hosts import Placement, mismatches
from aitune._checkpoint.storage import Location, named_file
from aitune._report.report import TuningReport, joined
from aitune.errors import CheckpointError


def location_of(file: str) -> Location:
    if not file or Path(file).is_dir():
        raise IsADirectoryError(f"{file!r} is a folder. Name the .ait file.")
    return named_file(file)


def _problems(archive: Archive) -> list[str]:
    placement = Placement({}, [], None)
    return [
        f"The tuned code of {wrapper['name']} cannot run here: {problem}"
        for wrapper in archive.manifest["wrappers"]
        for problem in mismatches(
            archive.manifest["host"], wrapper, placement.device_for(wrapper["path"], torch.device(wrapper["device"]))
        )
    ]


def show(options: argparse.Namespace) -> None:
    with folder.opened(location_of(options.file)) as archive, reading(archive.path):
        manifest, host = archive.manifest, archive.manifest["host"]
        say(f"{archive.path}: format {manifest['format']}, {size_text(archive.size)}")
        say(f"Built on {host['device_name']} ({host['gpu_architecture'] or host['platform']})")
        say(f"With {', '.join(f'{name} {version}' for name, version in host['versions'].items())}")
        say(f"Weights: {len(manifest['weights']['tensors'])} tensors")
        for wrapper in manifest["wrappers"]:
            say(f"{wrapper['name']}{' at ' + wrapper['path'] if wrapper['path'] else ''}, on {wrapper['device']}")
            for graph in wrapper["graphs"]:
                for size, index in graph["by_batch_size"].items():
                    backend = "eager" if index is None else graph["routes"][index]["description"]
                    say(f"  {graph['spec']['name']}, batch {size}: {backend}")
        for problem in _problems(archive):
            say(problem)
        reports = list(map(TuningReport.from_dict, manifest["reports"]))
        for report in reports:
            print(f"\n{report}")
    if options.html is not None:
        _draw(archive.path, reports, Path(options.html or archive.path.with_suffix(".html").name))


def _draw(checkpoint: Path, reports: list[TuningReport], target: Path) -> None:
    if not reports:
        raise CheckpointError(f"{checkpoint} holds no tuning report to draw: it was saved untuned.")
    if target.resolve() == checkpoint.resolve():
        raise CheckpointError(f"--html would overwrite the checkpoint {checkpoint}. Name another file.")
    with reading(checkpoint):  # odd fields are the checkpoint's fault, and a page that cannot be written is not
        report = joined(reports)
        report.to_dict()
    say(f"Wrote {report.save_html(target)}")


def verify(options: argparse.Namespace) -> int:
    """0 for a checkpoint that is whole and can run here, 3 for one that is whole only. Damage raises."""
    with folder.opened(location_of(options.file)) as archive, reading(archive.path):
        folder.verify(archive)
        sums = "its sums file agrees" if archive.has_sums else "it has no sums file"
        say(f"{archive.path}: OK. All {len(archive.files)} files match their hashes, and {sums}.")
        problems = _problems(archive)
    for problem in problems:
        say(problem)
    return 3 if problems else 0
