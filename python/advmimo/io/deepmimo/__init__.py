"""DeepMIMO's scenario folders, versions 2 to 4."""

from advmimo.io.deepmimo.folders import read_deepmimo

__all__ = ["read_deepmimo"]
