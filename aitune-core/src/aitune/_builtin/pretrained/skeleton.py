"""A model's folder as its library saves it, less the weights: configuration, tokenizer and preprocessors."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from aitune._builtin.pretrained import library, tasks
from aitune._builtin.pretrained.models import load_diffusion, load_model

# Code, pickles, and a PEFT adapter, which names another model to download.
_REFUSED_FILES = ("*.py", "*.pyc", "*.so", "*.bin", "*.pt", "*.pth", "*.pkl", "*.ckpt", "adapter_config.json")
_DIFFUSION_INDEX = "model_index.json"


def write_skeleton(model: Any, task: str, folder: Path) -> None:
    options = {"create_model_card": False} if task in (tasks.EMBEDDING, tasks.RANKING) else {}
    with _quietly():
        model.save_pretrained(str(folder), **options)
    for file in list(folder.rglob("diffusion_pytorch_model*")):
        file.unlink()
    # sentence-transformers' own small layers keep their weights, since it cannot build them without.
    for config in list(folder.rglob("config.json")):
        if "transformers_version" in json.loads(config.read_bytes()):
            for file in list(config.parent.glob("model*.safetensors*")):
                file.unlink()
            save_file({}, config.with_name("model.safetensors"), {"format": "pt"})


def foreign_code(folder: Path) -> str | None:
    """What building this model would run or fetch, beyond its libraries' own classes."""
    for pattern in _REFUSED_FILES:
        for file in folder.rglob(pattern):
            return f"the file {file.relative_to(folder).as_posix()}"
    for file in folder.rglob("*config*.json"):
        for kernel in _hub_kernels(json.loads(file.read_bytes())):
            return f"the kernel {kernel}"
    if (folder / "modules.json").exists():
        for module in json.loads((folder / "modules.json").read_bytes()):
            if not module["type"].startswith("sentence_transformers."):
                return f"the class {module['type']}"
    if (folder / _DIFFUSION_INDEX).exists():
        name = json.loads((folder / _DIFFUSION_INDEX).read_bytes())["_class_name"]
        for home, cls in [("diffusers", name), *_components(folder).values()]:
            if _library_class(home, cls) is None:
                return f"the class {home}.{cls}"
    return None


def _hub_kernels(value: Any, is_setting: bool = False) -> Iterator[str]:
    """transformers downloads and imports an `attn_implementation` that is named like a repository."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _hub_kernels(part, is_setting or "_implementation" in key)
    elif is_setting and isinstance(value, str) and "/" in value:
        yield value


def _components(folder: Path) -> dict[str, list[str]]:
    """A diffusers pipeline's parts, each as its library and class."""
    index = json.loads((folder / _DIFFUSION_INDEX).read_bytes())
    return {name: part for name, part in index.items() if isinstance(part, list) and part[0] is not None}


def _library_class(home: str, name: str) -> type | None:
    if home in ("diffusers", "transformers"):
        module = library(home)
    else:  # a part that belongs to one pipeline, such as a safety checker
        module = getattr(library("diffusers.pipelines"), home, None)
    found = getattr(module, str(name), None)
    is_theirs = isinstance(found, type) and found.__module__.partition(".")[0] in ("diffusers", "transformers")
    return found if is_theirs else None


def build_from_skeleton(folder: Path, task: str, device: torch.device) -> Any:
    """The model, with weights that hold nothing yet."""
    # transformers would fill each missing weight with random numbers, and print a table of them.
    with _quietly(), library("transformers.initialization").no_init_weights():
        if not (folder / _DIFFUSION_INDEX).exists():
            return load_model(str(folder), task, device)
        parts = {}
        for name, (home, class_name) in _components(folder).items():
            cls: Any = _library_class(home, class_name)
            if issubclass(cls, library("diffusers").ModelMixin):
                with torch.device("meta"):
                    parts[name] = cls.from_config(cls.load_config(folder / name))
        return load_diffusion(str(folder), local_files_only=True, **parts)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging = library("transformers.utils.logging")
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
