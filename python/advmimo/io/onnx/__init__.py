"""Graphs from ONNX files. The `onnx` package is an extra.

A file computes on whole batches, and a `Graph` on rows. `reading` walks the file's nodes, `nodes`
has the conversion of each kind, and `builder` follows the batch's axis through them.
"""

from pathlib import Path

from torch import nn

from advmimo.errors import BackendError
from advmimo.graph.twin import twin
from advmimo.io.files import check_readable, parsing


def load_onnx(path: Path) -> nn.Module:
    """The network in float32, for batches of any size along the first axis."""
    try:
        from advmimo.io.onnx.file import OnnxFile
    except ModuleNotFoundError as error:
        raise BackendError('ONNX files need: pip install ".[onnx]" in the clone') from error
    from advmimo.io.onnx.reading import read_graph

    with parsing(check_readable(path), "ONNX model"):
        return twin(read_graph(OnnxFile(path)))
