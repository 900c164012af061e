"""A model that adds Gaussian noise to its own input, at every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.errors import InputError, check_non_negative


class Smoothed(nn.Module):
    """A model that adds Gaussian noise to its input, so that no small change moves its mean far.

    It computes `network(x + noise · z)`, with a new standard normal z at each call, in eval mode
    too. That is one pass, with no vote. All networks of a `Joint` hear the same z. z comes from
    torch's global generator, whose seed an attacker must not know.

    Attacks average over the noise where this is the outermost module, and `certify.smoothed_bound`
    bounds the mean.

    Args:
        network: Any model. Its further arguments get no noise.
        noise: The standard deviation, in input units, of each real number: so of each part of a
            complex one.

    Example:
        >>> import torch
        >>> from advmimo import Smoothed
        >>> _ = torch.manual_seed(0)
        >>> model = Smoothed(torch.nn.Identity(), noise=0.5)
        >>> round(float(model(torch.zeros(10_000, 1)).std()), 1)
        0.5
    """

    def __init__(self, network: Callable[..., Any], noise: float) -> None:
        super().__init__()
        check_non_negative("noise", noise)
        if isinstance(network, Smoothed) or not callable(network):
            raise InputError("Smoothed takes one model, which is not smoothed already")
        self.network: Any = network
        self.noise = float(noise)
        self.training = getattr(network, "training", False)

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the network once, on a new draw of the noise.

        Args:
            x: The inputs `[n, ...]`, without noise.
            *args: The network's further arguments.
            **kwargs: Its further keywords.

        Returns:
            The network's outputs.
        """
        return self.network(x + self.noise * standard_noise(x), *args, **kwargs)

    def extra_repr(self) -> str:
        """Returns the noise, as `print` shows it."""
        return f"noise={self.noise}"


def standard_noise(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """With variance 1 in each real number; torch's own gives each part of a complex one a half."""
    device = like.device if generator is None else generator.device
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    shape = (*like.shape, 2) if like.is_complex() else like.shape
    drawn = torch.randn(shape, generator=generator, dtype=dtype, device=device)
    return (torch.view_as_complex(drawn) if like.is_complex() else drawn).to(like)


def without_noise(model: nn.Module) -> nn.Module:
    """The network behind the noise, or any other model as it is."""
    network: nn.Module = model.network if isinstance(model, Smoothed) else model
    return network


def with_noise_of(model: object, network: nn.Module) -> nn.Module:
    """`network`, behind the noise that `model` has, if any."""
    return Smoothed(network, model.noise) if isinstance(model, Smoothed) else network
