"""Turning a device's name into a device that works here."""

import torch

from advmimo.errors import BackendError, InputError


def resolve_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; try cpu, cuda or cuda:1") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise BackendError(f"torch {torch.__version__} cannot use {device}: {cause}")
    try:
        torch.zeros((), device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(f"cannot use the device {device}: {cause}") from error
    return device
