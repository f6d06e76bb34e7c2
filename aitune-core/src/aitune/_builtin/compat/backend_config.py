"""`BackendConfig`: the base of every backend's settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from aitune._base.classes import class_name
from aitune._base.config import unknown_name
from aitune._cache.fingerprint import digest, key_of

Self = TypeVar("Self", bound="BackendConfig")


class BackendConfig:
    """A base for a dataclass or an attrs class of settings."""

    __slots__ = ()  # so that a mistyped setting of a slotted subclass still raises

    def describe(self) -> str:
        """The fields that differ from their defaults."""
        defaults = _defaults(type(self))
        return ", ".join(f"{name}={value}" for name, value in self.to_dict().items() if value != defaults[name])

    def key(self) -> str:
        """A digest of the class and its settings."""
        return key_of(type(self), self.to_dict()) or digest(class_name(type(self)), repr(self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        """The fields by name."""
        return {name: getattr(self, name) for name in _defaults(type(self))}

    @classmethod
    def from_dict(cls: type[Self], data: Mapping[str, Any]) -> Self:
        """The settings that `to_dict` gave `data` for. Fields that it leaves out get their defaults."""
        known = _defaults(cls)
        for name in data.keys() - known:
            raise ValueError(unknown_name(f"field of {cls.__name__}", name, known))
        return cls(**data)


def _defaults(cls: type) -> dict[str, Any]:
    """By the constructor's arguments. A field with no default gets a marker that equals no value."""
    defaults = {}
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if field.init:
                factory = field.default_factory
                defaults[field.name] = field.default if factory is dataclasses.MISSING else factory()
    elif attrs.has(cls):
        for attribute in attrs.fields(cls):
            if attribute.init:
                make = getattr(attribute.default, "factory", None)
                defaults[attribute.name] = make() if make else attribute.default
    else:
        raise TypeError(f"{cls.__name__} has no fields. Decorate it with @dataclasses.dataclass.")
    return defaults
