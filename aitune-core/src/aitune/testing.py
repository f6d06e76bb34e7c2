"""A conformance suite for backends. Subclass it in a test file, and run pytest:

class TestMine(BackendConformance):
    @classmethod
    def make_backend(cls):
        return MyBackend()
"""

from aitune._builtin.conformance import BackendConformance

__all__ = ["BackendConformance"]
