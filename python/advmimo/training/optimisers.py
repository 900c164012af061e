"""The optimisers that a recipe can name."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A quintic whose iteration takes every singular value in (0, 1] to about 1 (Jordan et al., 2024).
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.95
_NARROWEST_MATRIX = 16


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum of each weight matrix; the rest takes Adam's steps.

    On these small regression networks it needs several times fewer samples than Adam, and leaves
    no dead units. `torch.optim.Muon` works in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rate = group["lr"]
        for weight in group["params"]:
            gradient, state = weight.grad, self.state[weight]
            if gradient is None:
                continue
            if weight.is_complex():
                weight, gradient = map(torch.view_as_real, (weight, gradient.resolve_conj()))
            is_matrix = weight.ndim == 2 and min(weight.shape) >= _NARROWEST_MATRIX
            if not state:
                state["mean"] = torch.zeros_like(weight)
                if not is_matrix:
                    state.update(
                        square=torch.zeros_like(weight), step=torch.zeros((), device="cpu")
                    )
            if is_matrix:
                ahead = gradient.lerp(state["mean"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                # The factor gives the step the size that Adam's typically has at this rate.
                size = rate * 0.2 * max(weight.shape) ** 0.5
                weight.mul_(1 - rate * group["weight_decay"]).sub_(
                    orthogonalised(ahead), alpha=size
                )
            else:
                step = float(state["step"].add_(1))
                spread = state["square"].lerp_(gradient.square(), 0.001) / (1 - 0.999**step)
                size = rate / 4 / (1 - 0.9**step)
                weight.addcdiv_(
                    state["mean"].lerp_(gradient, 0.1), spread.sqrt_().add_(1e-8), value=-size
                )


def orthogonalised(matrix: Tensor) -> Tensor:
    """About U Vᵀ, for `matrix` = U S Vᵀ."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        higher = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, higher, matrix, beta=linear)
    return matrix


# From the parameters and the weight decay. The trainer sets the rate before each step.
OPTIMISERS: dict[str, Callable[[Sequence[Tensor], float], torch.optim.Optimizer]] = {
    "adam": lambda weights, decay: torch.optim.AdamW(
        weights, weight_decay=decay, fused=not any(weight.is_complex() for weight in weights)
    ),
    "muon": Muon,
    "rmsprop": lambda weights, decay: torch.optim.RMSprop(weights, weight_decay=decay),
    "sgd": lambda weights, decay: torch.optim.SGD(weights, weight_decay=decay),
}
