"""Tensors as the addresses that the compiled kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advmimo.errors import BackendError
from advmimo.threats.region import Operand


def addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    """Of contiguous tensors that the caller has checked, and keeps. None gives a null pointer."""
    return tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)


class Pointers:
    """Gives the addresses of checked tensors, and keeps alive what they point to."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._kept: list[Tensor] = []

    def readable(
        self,
        tensor: Tensor | None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> int:
        if tensor is None:
            return 0
        if tensor.device != self._device or (shape is not None and tensor.shape != shape):
            raise BackendError(
                f"a kernel needs shape {shape} on {self._device}, "
                f"not {list(tensor.shape)} on {tensor.device}"
            )
        dtype = dtype or self._dtype
        if tensor.dtype != dtype:
            tensor = tensor.detach().to(dtype)
        self._kept.append(tensor)
        return self.address(tensor)

    def address(self, tensor: Tensor) -> int:
        """Of a tensor that the caller keeps, with the right shape, dtype and device."""
        if not tensor.is_contiguous() or tensor.is_neg():
            self._kept.append(tensor := tensor.detach().resolve_neg().contiguous())
        return tensor.data_ptr()

    def writable(self, tensor: Tensor | None, shape: Sequence[int]) -> int:
        address = self.readable(tensor, shape)
        if tensor is not None and address != tensor.data_ptr():
            raise BackendError(f"a kernel writes only to contiguous {self._dtype} tensors")
        return address

    def operand(
        self, operand: Operand, shape: Sequence[int], dtype: torch.dtype | None = None
    ) -> tuple[int, int, int, float]:
        """The fields of the kernels' `Operand`."""
        if not isinstance(operand, Tensor):
            return 0, 0, 0, operand
        rows, width = operand.shape
        own_shape = (1 if rows == 1 else shape[0], 1 if width == 1 else shape[1])
        address = self.readable(operand, own_shape, dtype)
        return address, 0 if rows == 1 else width, 0 if width == 1 else 1, 0.0
