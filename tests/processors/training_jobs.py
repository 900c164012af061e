"""Jobs for the training kernel. All must give AVX2's bits, dropout's masks included."""

import torch
from torch import nn

from advmimo.backends import extensions
from advmimo.backends.training_kernel import on_kernel
from advmimo.graph.ops.activations import activations
from advmimo.models.joint import Joint
from tests.backends.test_sparse_products import network as quiet_network
from tests.backends.test_training_kernel import APART, NORMED, dense

VIEWS = 2
NETWORKS = APART | {
    "dropout": (lambda: dense(7, 45, 18, 3, between=lambda _: [nn.ReLU(), nn.Dropout(0.3)]), (7,)),
    "sparse": (lambda: quiet_network((9, 131, 135, 130)), (9,)),
    "activations": (lambda: Joint([two_layers(kind()) for kind in activations()]), (3,)),
}


def two_layers(activation):
    return nn.Sequential(nn.Linear(3, 9), activation.module(), nn.Linear(9, 2))


def step(name, rows=34, threads=1):
    """The outputs, any running statistics, the gradients, and where there are any, the records'."""
    make, row = (NETWORKS | NORMED)[name]
    x = torch.randn(rows, *row)
    with extensions.use_threads(threads), on_kernel(make().train(), x) as kernel:
        tape = kernel.forward(x, seed=0x9E3779B97F4A7C15)
        behind = torch.randn(tape.outputs.shape)
        tape.backward(behind)
        tape.gradients()
        if name not in NORMED:
            tape.squared_norms()
            tape.gradients(1 / tape.squared_norms(VIEWS).sqrt())


def dropped_record():
    """A factor of 0 drops a record that is NaN."""
    make, row = NETWORKS["dropout"]
    x = torch.randn(10, *row).index_fill(0, torch.tensor([3]), torch.nan)
    with on_kernel(make().train(), x) as kernel:
        tape = kernel.forward(x, seed=1)
        tape.backward(tape.outputs)
        assert tape.gradients(tape.squared_norms(VIEWS).isfinite())[0].isfinite().all()
