"""The versioned safetensors container that every stored format uses."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.files import PathLike, check_readable, parsing, write_atomically

_HEADER_KEY = "advmimo"


def is_own_file(path: PathLike) -> bool:
    """Of a safetensors file: whether advmimo wrote it."""
    with parsing(path, "safetensors file"), safetensors.safe_open(path, "pt") as file:
        return _HEADER_KEY in (file.metadata() or {})


@dataclass(frozen=True)
class Format:
    """A kind of file: tensors, and a JSON header that names the kind and its version."""

    kind: str
    version: int

    def write(
        self, path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        packed = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        # safetensors has complex numbers only in its latest versions, and of one width.
        if pairs := [name for name, tensor in packed.items() if tensor.is_complex()]:
            packed |= {name: torch.view_as_real(packed[name].resolve_conj()) for name in pairs}
            header = {**header, "complex": pairs}
        text = json.dumps({"format": self.kind, "format_version": self.version, **header})
        write_atomically(path, safetensors.torch.save(packed, {_HEADER_KEY: text}))

    @contextmanager
    def read(self, path: PathLike) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
        """Gives the header and the tensors; errors in the `with` block are blamed on the file."""
        check_readable(path)
        with parsing(path, self.kind), safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _HEADER_KEY not in metadata:
                raise InputError(f"not a {self.kind} that advmimo wrote")
            header = json.loads(metadata[_HEADER_KEY])
            if header["format"] != self.kind:
                raise InputError(f"holds a {header['format']}, not a {self.kind}")
            if header["format_version"] > self.version:
                raise InputError(f"has format version {header['format_version']}; upgrade advmimo")
            # Copies, because a mapped file that is rewritten would change them underfoot.
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            pairs = header.pop("complex", ())
            yield header, tensors | {name: torch.view_as_complex(tensors[name]) for name in pairs}
