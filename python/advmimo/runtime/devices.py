"""Turning a device's name into a device that works here."""

import torch

from advmimo.errors import BackendError, InputError


def resolve_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; try cpu, cuda or cuda:1") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise BackendError(f"cannot use {device}: {why_no_gpu()}")
    try:
        # Budgets and metrics are worked out in float64, which not every device has.
        torch.zeros((), dtype=torch.float64, device=device).item()
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(f"cannot use the device {device}: {cause}") from error
    return device


def why_no_gpu() -> str:
    cause = "finds no GPU, or no driver" if torch.version.cuda else "was built without CUDA"
    return f"torch {torch.__version__} {cause}"
