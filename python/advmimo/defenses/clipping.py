"""The sum of per-record gradients, each clipped once, by Opacus' ghost clipping."""

import copy
import warnings

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.joint import Joint
from advmimo.training.plan import Plan, Records, combined_losses, trainable


def clip_factors(norms: Tensor, clip_norm: float) -> Tensor:
    return clip_norm / norms.clamp_min(clip_norm)


def check_clippable(network: nn.Module) -> None:
    for name, module in network.named_modules():
        if isinstance(module, nn.modules.batchnorm._NormBase) and (
            isinstance(module, nn.modules.batchnorm._BatchNorm) or module.track_running_stats
        ):
            raise InputError(
                f"the layer {name!r} ({type(module).__name__}) mixes the records of a batch, which "
                "voids differential privacy; remove it, or use LayerNorm"
            )


class GhostClipper:
    """Opacus' hooks go on a twin that shares the network's memory.

    The network itself stays bare, so an attack on it still lowers to the kernel, and the attack's
    backward passes cannot reach the hooks.
    """

    def __init__(self, network: nn.Module) -> None:
        from opacus.grad_sample import GradSampleModuleFastGradientClipping

        shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in network.parameters()}
        self._twin = copy.deepcopy(network, shared).train()
        self._weights = trainable(self._twin)
        self._hooks = GradSampleModuleFastGradientClipping(self._twin, loss_reduction="sum")

    def clipped_sum(self, plan: Plan, views: Records, clip_norm: float) -> list[Tensor]:
        """For each trainable parameter. One clip covers all of a record's views and networks."""
        if not len(views.inputs):
            return [torch.zeros_like(weight) for weight in self._weights]
        inputs = views.inputs.detach().requires_grad_()
        self._hooks.enable_hooks()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            losses = combined_losses(plan, self._outputs(inputs), views.targets)
            # This pass reaches every hook, and computes no weight's gradient.
            torch.autograd.grad(losses.sum(), inputs, retain_graph=True)
            self._hooks.disable_hooks()
            norms = self._hooks.get_norm_sample()
            if norms.shape != losses.shape:
                raise InputError("under differential privacy every layer must keep the batch axis")
            return list(torch.autograd.grad(losses, self._weights, clip_factors(norms, clip_norm)))

    def _outputs(self, inputs: Tensor) -> Tensor:
        """`[batch, view, ...]`. Opacus takes the view axis as a sequence within one record."""
        if inputs.shape[1] == 1:
            return torch.unsqueeze(self._twin(inputs[:, 0]), 1)
        if inputs.ndim != 3:
            raise InputError("differential privacy with several views needs inputs of one axis")
        outputs: Tensor = self._twin(inputs)
        return outputs.transpose(1, 2) if isinstance(self._twin, Joint) else outputs
