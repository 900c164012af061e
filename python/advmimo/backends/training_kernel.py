"""A training step of dense networks on the CPU kernel. The loss stays in torch."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from advmimo.arrays import in_memory
from advmimo.backends import extensions
from advmimo.backends.cores import on_torch_threads
from advmimo.backends.extensions import CPU
from advmimo.backends.training_chains import Chains
from advmimo.errors import BackendError
from advmimo.graph.folding import are_plain
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.reading import is_intercepted


class Tape:
    """One batch's way through a network: what `KernelNetwork.forward` gives.

    Attributes:
        outputs: As the network gives them, `[rows, ...]`, with no gradient.
    """

    def __init__(self, chains: Chains, x: Tensor, seed: int, spare: list[Tensor]) -> None:
        self._chains, self._rows, self._has_deltas = chains, len(x), False
        self._call = extensions.kernels(CPU).call
        fields = [[layer.fields() for layer in layers] for layers in chains.networks]
        self._step = self._call("training_step", fields, len(x))
        # Fresh pages would take a third of the step, so the memory goes on to the next tape.
        floats, memory = self._step.tape_floats(), spare.pop() if spare else None
        if memory is None or len(memory) < floats:
            memory = x.new_empty(floats + floats // 8)
        weakref.finalize(self, spare.append, memory)
        # The kernel keeps these addresses, whatever becomes of the network.
        self._weights = [t.untyped_storage() for layer in chains.layers for t in layer.tensors()]
        x = x.resolve_neg().contiguous()
        self.outputs = x.new_empty(len(x), *chains.output_row)
        job = x.data_ptr(), chains.has_own_inputs, self.outputs.data_ptr(), seed, memory.data_ptr()
        self._call("train_forward", self._step, job)
        for layer in chains.layers:
            if layer.batches is not None:
                layer.batches += 1

    def backward(self, output_gradient: Tensor) -> None:
        """The first half of the way back, which finds each layer's deltas. It runs once.

        Args:
            output_gradient: That of the loss, shaped as `outputs`.
        """
        if self._has_deltas:
            raise BackendError("the training kernel goes backward once for each forward pass")
        gradient = _as_floats(output_gradient, self._rows, *self._chains.output_row)
        self._call("train_backward", self._step, gradient.data_ptr())
        self._has_deltas = True

    def squared_norms(self, views: int = 1) -> Tensor:
        """Each record's squared gradient norm, over all trainable weights of all networks.

        With several views it has an allowance for float32's rounding of their sum.

        Args:
            views: How many adjacent rows are one record.

        Returns:
            float64 `[rows / views]`; not finite where the record's gradient is not.
        """
        self._check_records(self._rows // max(views, 1), views)
        norms = torch.empty(self._rows // views, dtype=torch.float64, device=CPU)
        self._call("train_norms", self._step, views, norms.data_ptr())
        return norms

    def gradients(self, factors: Tensor | None = None) -> list[Tensor]:
        """The second half: the sum of the records' gradients.

        Args:
            factors: `[records]`, by which each is multiplied. 0 drops a record, even one with NaN.

        Returns:
            A new tensor for each of the network's trainable parameters, in its order.
        """
        job = self._rows, 1, 0
        if factors is not None:
            factors = _as_floats(factors, len(factors))
            views = max(self._rows // max(len(factors), 1), 1)
            self._check_records(len(factors), views)
            job = len(factors), views, factors.data_ptr()
        self._check_deltas()
        sums = {weight: torch.empty_like(weight) for weight in self._chains.trained}
        self._call("train_gradients", self._step, job, [each.data_ptr() for each in sums.values()])
        return [sums[weight] for weight in self._chains.parameters]

    def _check_records(self, count: int, views: int) -> None:
        self._check_deltas()
        if self._chains.joins_rows:
            raise BackendError("with BatchNorm a record has no gradient of its own")
        if views < 1 or count * views != self._rows:
            raise BackendError(f"{self._rows} rows are not {count} records of {views} views")

    def _check_deltas(self) -> None:
        if not self._has_deltas:
            raise BackendError("the tape has not gone backward")


class KernelNetwork:
    """Stands in for a network in training mode, on its live weights.

    It takes chains of `Linear`, `BatchNorm1d`, `Dropout`, fixed shifts and scales, reshapes and the
    kernels' activations: alone, or in a `Joint` or a `Separate`.

    Attributes:
        network: The one that it stands in for.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._chains: Chains | None = None
        self._spare: list[Tensor] = []

    @classmethod
    def of(cls, network: nn.Module, inputs: Tensor) -> Self | None:
        """The stand-in for a network.

        Args:
            network: In training mode.
            inputs: Any batch that it takes, `[n, ...]`.

        Returns:
            None if there is no kernel, or it cannot take the network.
        """
        kernel = cls(network)
        with suppress(Unsupported):
            kernel._chains_for(inputs)
            return kernel
        return None

    def takes(self, x: Tensor) -> bool:
        """Whether `forward` can take the batch `x`, with the network as it is."""
        with suppress(Unsupported):
            self._chains_for_batch(x)
            return True
        return False

    def forward(self, x: Tensor, seed: int) -> Tape:
        """Runs the network, and keeps what the way back needs.

        Args:
            x: float32 `[rows, ...]`.
            seed: 64 bits, from which with a row's number its dropout follows.

        Returns:
            The tape, with the outputs.

        Raises:
            Unsupported: If the network has since become one that the kernel cannot take.
        """
        return Tape(self._chains_for_batch(x), x, seed % 2**64, self._spare)

    def __call__(self, x: Tensor) -> Tensor | None:
        """`network(x)` for autograd.

        Args:
            x: `[rows, ...]`.

        Returns:
            None if torch must run it: the kernel cannot, or `x` needs a gradient too.
        """
        if x.requires_grad:
            return None
        try:
            chains = self._chains_for_batch(x)
        except Unsupported:
            return None
        seed = int(torch.empty((), dtype=torch.int64, device=CPU).random_()) if chains.drops else 0
        through: Any = _Taped.apply
        outputs: Tensor = through(Tape(chains, x, seed, self._spare), *chains.parameters)
        return outputs

    def _chains_for_batch(self, x: Tensor) -> Chains:
        chains = self._chains_for(x)
        if chains.joins_rows and len(x) < 2:
            raise Unsupported("its BatchNorm needs two rows")
        return chains

    def _chains_for(self, x: Tensor) -> Chains:
        kernels = extensions.load(CPU)
        if isinstance(kernels, str) or not x.ndim or not are_plain([x], CPU) or is_intercepted(CPU):
            raise Unsupported("the kernel takes float32 on the CPU, without hooks or autocast")
        chains, row = self._chains, tuple(x.shape[1:])
        if chains is None or chains.row != row or not chains.is_current():
            chains = self._chains = Chains(self.network, row, kernels.module.activations)
        return chains


@contextmanager
def on_kernel(network: nn.Module, inputs: Tensor) -> Iterator[KernelNetwork | None]:
    """Goes round a training loop, in which every CPU kernel then runs on torch's threads.

    Args:
        network: In training mode.
        inputs: Any batch that it takes, `[n, ...]`.

    Yields:
        What `KernelNetwork.of` gives.
    """
    with on_torch_threads():
        yield KernelNetwork.of(network, inputs)


@contextmanager
def forward_only(outputs: Tensor) -> Iterator[None]:
    """Goes round a loss of a `KernelNetwork`'s outputs, since the kernel goes backward only once.

    Raises:
        Unsupported: If the loss itself differentiates the network, as a gradient penalty does.
    """

    def refuse(_: Tensor) -> None:
        raise Unsupported("its loss differentiates it")

    with outputs.register_hook(refuse):
        yield


class _Taped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, *parameters: Tensor) -> Tensor:
        # The outputs will own this node, so a tape that kept them would never be freed.
        ctx.tape, outputs = tape, tape.outputs
        del tape.outputs
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, behind: Tensor) -> tuple[Tensor | None, ...]:
        ctx.tape.backward(behind)
        return None, *ctx.tape.gradients()


def _as_floats(values: Tensor, *shape: int) -> Tensor:
    if values.shape != shape:
        raise BackendError(f"the kernel needs shape {list(shape)}, not {list(values.shape)}")
    return in_memory(values.detach().to(CPU, torch.float32))
