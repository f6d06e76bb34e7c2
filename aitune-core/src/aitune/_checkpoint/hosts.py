"""Whether a checkpoint's tuned code can run here, and on which devices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from aitune._backend.registry import find_backend
from aitune._base.config import unknown_name
from aitune._base.host import checked_device, describe_host, device_of, package_version
from aitune._base.plugins import install_hint, plugin_manager

# The one backend whose saved form runs on any device.
_PORTABLE = "aitune.eager"


def saved_backends(wrapper: dict[str, Any]) -> list[dict[str, Any]]:
    """The outermost backend of every route of one wrapper."""
    return [route["backend"] for graph in wrapper["graphs"] for route in graph["routes"]]


def _ids(backend: dict[str, Any]) -> Iterator[str]:
    yield backend["id"]
    inner = backend["state"].get("inner")
    if backend["id"].startswith("aitune.") and isinstance(inner, dict):
        yield from _ids(inner)


def is_present(device: torch.device) -> bool:
    try:
        checked_device(device)
    except ValueError:
        return False
    return True


def mismatches(host: dict[str, Any], wrapper: dict[str, Any], device: torch.device) -> list[str]:
    """Why the tuned code of one wrapper cannot run on `device` here. Nothing native is touched to find out."""
    backends, built_on = saved_backends(wrapper), torch.device(wrapper["device"])
    if not backends:
        return []
    if device.type != built_on.type and any(backend["id"] != _PORTABLE for backend in backends):
        gpu = f" ({host['device_name']}, {host['gpu_architecture']})" if built_on.type == "cuda" else ""
        return [f"it was built for a {built_on.type} device{gpu}, and would be loaded on {device}"]
    here, found = describe_host(device), []
    # Only the core's own hook is sure to need the class.
    by_class = len(plugin_manager().hook.aitune_load_backend.get_hookimpls()) == 1
    for backend in backends:
        needs = backend["requires"]
        for name, wanted in needs["packages"].items():
            version = package_version(name)
            if version is None:
                found.append(
                    f"it needs {name}. {install_hint(name)}" if name.startswith("aitune-") else f"it needs {name}"
                )
            elif wanted is not None and version != wanted:
                found.append(f"it was built with {name} {wanted}, and this host has {version}")
        for backend_id in _ids(backend):
            if by_class and find_backend(backend_id) is None:
                found.append(f"no installed plugin has the backend {backend_id!r}")
        if needs["same_gpu"] and host["gpu_architecture"] != here["gpu_architecture"]:
            gpu = here["gpu_architecture"] or "none"
            found.append(f"it was built for the GPU architecture {host['gpu_architecture']}, and this host has {gpu}")
        if needs["native"] and host["platform"] != here["platform"]:
            found.append(f"it was built for {host['platform']}, and this host is {here['platform']}")
        elif needs["native"] and (absent := sorted(set(host["cpu_features"]) - set(here["cpu_features"]))):
            found.append(f"this CPU lacks the features {', '.join(absent)}")
    return list(dict.fromkeys(found))


class Placement:
    """Where each part of the model goes: as `device_map` says, else on the kind of device it was saved from."""

    def __init__(
        self, parts: dict[str, torch.nn.Module], wrappers: list[dict[str, Any]], device_map: Mapping[str, Any] | None
    ) -> None:
        if device_map is not None and not isinstance(device_map, Mapping):
            raise TypeError('device_map must map module names to devices, such as {"": "cuda:1"}.')
        self._wanted: dict[str, torch.device] = {}
        for name, device in (device_map or {}).items():
            named = [wrapper["path"] for wrapper in wrappers if wrapper["name"] == name]
            paths = [name] if name == "" or name in parts else named
            if not paths:
                known = {*parts, *(wrapper["name"] for wrapper in wrappers)}
                raise ValueError(unknown_name("module in device_map:", str(name), [n for n in known if "." not in n]))
            self._wanted.update(dict.fromkeys(paths, checked_device(device)))
        # Of several GPUs, the one that the fresh model is on.
        self._current = {path: device_of(part) for path, part in parts.items()}

    def device_for(self, name: str, saved: torch.device) -> torch.device:
        prefixes = [".".join(name.split(".")[:end]) for end in range(name.count(".") + 1, -1, -1)]
        for prefix in prefixes:
            if prefix in self._wanted:
                return self._wanted[prefix]
        current = next((device for prefix in prefixes if (device := self._current.get(prefix))), None)
        choices = [current] if current and current.type == saved.type else []
        choices += [saved, torch.device(saved.type), torch.device("cpu")]
        return next(checked_device(device) for device in choices if is_present(device))
