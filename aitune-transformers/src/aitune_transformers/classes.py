"""Knowing a library's classes without importing it."""


def descends(cls: type, package: str, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.partition(".")[0] == package for base in cls.__mro__)
