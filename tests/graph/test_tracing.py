"""A traced graph is the module's function, in values and gradients, or the module is refused."""

import math
import random
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F

from advmimo import InputError, attacks, certify
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.reading import graphs_of
from advmimo.graph.twin import twin
from advmimo.objectives import SumAbove
from tests.graph.strangers import STRANGERS
from tests.support import share_close

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:LSTM with proj")
CPU, SUM = torch.device("cpu"), SumAbove(0.0)
# One row, and as many as the other axes have, are where the batch's axis can be mistaken.
ROWS = (1, 3, 5)


class Calling(nn.Module):
    """On rows of [3, 3]."""

    def __init__(self, function):
        super().__init__()
        self.function, self.fc = function, nn.Linear(3, 3)
        self.w, self.v = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.randn(3))
        self.lstm, self.attention = nn.LSTM(3, 3), nn.MultiheadAttention(3, 1, batch_first=True)
        self.register_buffer("order", torch.tensor([2, 0]))

    def forward(self, x):
        return self.function(self, x)


def graph_of(model, x):
    (graph,) = graphs_of(model, x.shape, CPU, x.dtype)
    return graph


def assert_same_function(model, x):
    made, x = twin(graph_of(model, x)), x.requires_grad_()
    expected, found = model.eval()(x.clone()), made(x.clone())
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    slopes = (torch.autograd.grad(y, x, weights)[0] for y in (found, expected))
    torch.testing.assert_close(*slopes)
    return made


def stranger(name):
    make, row = STRANGERS[name]
    model = make()
    for key, buffer in model.named_buffers():
        if "running" in key:
            buffer.uniform_(0.5, 1.5)
    return model, row


@pytest.mark.parametrize("name", STRANGERS)
def test_network_is_followed_and_left_as_it_was(name):
    model, row = stranger(name)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    for rows in ROWS:
        x = torch.randn(rows, *row)
        made = assert_same_function(model.train(), x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    # A twin serves any batch, and can itself lie in a custom module.
    x = torch.randn(2, *row)
    torch.testing.assert_close(made(x), model(x))
    wrapped = Calling(lambda m, x: m.inner(x))
    wrapped.inner = made
    assert_same_function(wrapped, x)


BOUNDED_STRANGERS = {
    *("resnet", "pre-activation", "vt-cnn2", "crnet", "squeeze and excite", "transmitter"),
    *("u-net", "time distributed"),
}


@pytest.mark.parametrize("name", STRANGERS)
def test_network_is_attacked_and_bounded_rightly_or_refused(name, needs_kernels):
    model, row = stranger(name)
    x = torch.randn(6, *row)
    result = attacks.fgsm(model, x, SUM, eps=0.01)
    assert share_close(result.value, SUM(model.eval()(result.x_adv.clone()))) == 1
    assert (result.kernel == "loop") == (result.reason is None)
    if name in BOUNDED_STRANGERS:
        assert (result.value <= certify.upper_bound(model, x, SUM, eps=0.01, time_limit_s=0)).all()
    else:
        with pytest.raises(InputError, match=r"cannot be certified: .*(has no bound|batch)"):
            certify.upper_bound(model, x, SUM, eps=0.01)


def written_then_viewed(m, x):
    y = m.fc(x)
    kept = y.clone()
    y *= 2
    y -= kept.tanh()
    y /= 3
    y **= 2
    return y.view(len(y), -1).clamp_(max=0.5) + kept.flatten(1)


def table_made_in_forward(m, x):
    table = torch.zeros(3, 3)
    table[:, 0::2] = torch.sin(torch.arange(3.0))[:, None]
    return x + table


def grown_from_nothing(m, x):
    out = torch.tensor([])
    for step in range(x.size(1)):
        out = torch.cat((out, m.fc(x[:, step])), 1)
    return out


def assembled(m, x):
    out = torch.zeros(x.size(0), 4, 3, dtype=x.dtype)
    for step in range(3):
        out[:, step] = m.fc(x[:, step])
    out[..., 1:, [2, 0]] = x[:, :1, 1:].tanh()
    out[:, 0, ::2] = 0.5
    return out


GAINS = {"outer": [torch.tensor([0.5, 2.0, 3.0])]}
FOLLOWED = {
    "operators": lambda m, x: (1 - x) * (2 / (x * x + 1)) - (-x) / 3 + abs(x),
    "constant first": lambda m, x: m.w - x + m.v / (x.exp() + 1) + m.v * x + torch.rsub(x, 2),
    "alpha": lambda m, x: torch.add(x, x.tanh(), alpha=3).sub(x * x, alpha=2),
    "powers": lambda m, x: x**3 + (x**2 + 1) ** -1.5 + x.pow(4) + (x.abs() + 1).rsqrt() + x**1,
    "decibels": lambda m, x: 10 ** (x / 10) + torch.log10(x.square() + 1) + x.exp().log2(),
    "clamps": lambda m, x: x.clamp_min(0) + x.clamp(-1, 0.5) + F.hardtanh(x) + x.clip(max=0),
    "larger": lambda m, x: torch.max(x, m.fc(x)) + torch.minimum(m.v, x) + x.min(x.tanh()),
    "unit norm": lambda m, x: x / x.norm(dim=-1, keepdim=True) + x / x.norm(1, (1, 2), True),
    "linalg": lambda m, x: torch.linalg.norm(x, dim=1) + torch.linalg.vector_norm(x, math.inf, 2),
    "normalize": lambda m, x: F.normalize(x) + F.normalize(x, p=1, dim=-1),
    "normalize zeros": lambda m, x: F.normalize((x - 100).relu() + 0 * x, eps=1e-3),
    "standardised": lambda m, x: (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6),
    "variances": lambda m, x: (
        x.var((1, 2), False, True)[:, 0] * torch.var(x, dim=[-1], correction=2)
    ),
    "numpy's words": lambda m, x: torch.concatenate([x, x.sum(axis=1, keepdims=True)], axis=1),
    "extremes": lambda m, x: x.max(1).values - x.min(dim=2)[0] + x.amin(-1) + x.amax(1),
    "one number": lambda m, x: x.sum((1, 2)).view(-1, 1) * m.v,
    "slices": lambda m, x: (
        x[:, 1:, ::2] + x[:, :-1, -2:] + x[..., None, 0, 1:] + x[:, :, :][:, :2, 1:]
    ),
    "lists": lambda m, x: x[:, [2, 0]] + x[:, m.order] + x.index_select(1, m.order),
    "list and number": lambda m, x: torch.stack([x, -x, x * x], 1)[:, 1, :, [0, -1]],
    "mask": lambda m, x: x[:, :, m.order.new_tensor([1, 0, 1]).bool()],
    "narrow": lambda m, x: x.narrow(2, -2, 2).select(1, -1),
    "chunks": lambda m, x: torch.cat(x.chunk(2, 1)[::-1] + x.split([1, 2], dim=1), 1),
    "splits": lambda m, x: torch.split(x, 2, -1)[0] * x.tensor_split([1], 2)[1],
    "axes": lambda m, x: x.mT + x.movedim(1, -1) * x.permute([2, 0, 1]).swapaxes(0, 1),
    "batch last": lambda m, x: (m.w @ x[:, 0].T + m.v[:, None]).softmax(0).t(),
    "stacked first": lambda m, x: torch.stack([x, m.fc(x)]).mean(0),
    "ones": lambda m, x: x.unsqueeze(0).unsqueeze(-1).squeeze(-1).squeeze(0).unflatten(1, (1, 3)),
    "turned": lambda m, x: x.flip(1, 2) + torch.roll(x, (1, -1), (1, 2)) + torch.flip(x, dims=[-1]),
    "repeats": lambda m, x: x.repeat(1, 2, 1) + x.repeat_interleave(2, dim=1) + x.tile(2, 1),
    "expand": lambda m, x: x[:, :1].expand(-1, 4, 3) + x[:, 0, 0, None, None] * m.v,
    "outer": lambda m, x: x[:, 0].unsqueeze(2) * x[:, 1].unsqueeze(1) + m.w[None],
    "products": lambda m, x: torch.bmm(x, x.mT) + m.w @ x + (x @ m.v)[:, None] + m.w[None] @ x,
    "tied weights": lambda m, x: F.linear(m.fc(x).tanh(), m.fc.weight.t(), m.v),
    "addmm": lambda m, x: torch.addmm(m.v, x[:, 0], m.w).mm(m.w),
    "glu": lambda m, x: F.glu(x[:, :2], 1),
    "padded by hand": lambda m, x: torch.cat([x.new_zeros(len(x), 1, 3), x, torch.ones_like(x)], 1),
    "same for each row": lambda m, x: x * m.w.repeat(len(x), 1, 1) + torch.full(x.shape, 2.0),
    "types": lambda m, x: x.to(m.w.device).type_as(m.w).to(x.dtype) * (m.w > 0) * m.v.to(x),
    "dead values": lambda m, x: [m.fc(x), x.tanh(), m.attention(x, x, x), x.max(1)][1],
    "nothing": lambda m, x: (m.fc(x), x)[1],
    "in place": written_then_viewed,
    "table": table_made_in_forward,
    "grown": grown_from_nothing,
    "assembled": assembled,
    "global constant": lambda m, x: +x * GAINS["outer"][0],
    "differences": lambda m, x: x.diff(2, dim=1) * torch.diff(x)[..., :1],
    "shuffled": lambda m, x: F.channel_shuffle(torch.cat([x, x.exp()], 1), 2),
    "no channels": lambda m, x: F.max_pool1d(x.flatten(1), 4) * F.adaptive_avg_pool2d(x, 1)[:, 0],
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_function_is_followed(name):
    model = Calling(FOLLOWED[name]).double()
    for rows in ROWS:
        assert_same_function(model, torch.randn(rows, 3, 3, dtype=torch.float64))


@pytest.mark.parametrize("name", FOLLOWED)
def test_function_before_a_dense_layer_is_attacked_and_bounded_rightly_or_refused(name):
    x, inner = torch.randn(6, 3, 3), Calling(FOLLOWED[name])
    model = nn.Sequential(inner, nn.Flatten(), nn.Linear(inner(x)[0].numel(), 2))
    result = attacks.fgsm(model, x, SUM, eps=1e-3)
    assert share_close(result.value, SUM(model(result.x_adv))) == 1
    with suppress(InputError):
        assert (result.value <= certify.upper_bound(model, x, SUM, eps=1e-3, time_limit_s=0)).all()


def test_dead_values_leave_no_node_and_shared_weights_stay_shared():
    x = torch.randn(2, 3, 3)
    assert [op.name for op in graph_of(Calling(FOLLOWED["dead values"]), x).ops] == ["tanh"]
    model = Calling(lambda m, x: m.fc(m.fc(x) * m.v))
    made = twin(graph_of(model, x))
    assert set(made.parameters()) == {*model.fc.parameters(), model.v}


def view_read_after_write(m, x):
    y = m.fc(x)
    view = y.transpose(1, 2)
    y.relu_()
    return view


def written_through(view):
    def function(m, x):
        y = m.fc(x)
        view(y).mul_(2)
        return y

    return function


def stored_into(index, value):
    def function(m, x):
        out = x.clone()
        out[index] = value(out)
        return out

    return function


def added_into_a_part(m, x):
    out = torch.zeros_like(x)
    out[:, 0].add_(x[:, 1])
    return out + x


def constant_changed_after_use(m, x):
    gain = torch.ones(3)
    y = x * gain
    gain *= 2
    return y + gain


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


BATCH, IN_PLACE = "batch", "in place"
REFUSED = {
    "mean of rows": (lambda m, x: x - x.mean(0), BATCH),
    "mean of all": (lambda m, x: x - x.mean(), BATCH),
    "negative dim": (lambda m, x: x.softmax(-3), BATCH),
    "norm of all": (lambda m, x: x / x.norm(), BATCH),
    "variance of all": (lambda m, x: x / x.flatten(1).var(True), BATCH),
    "first row": (lambda m, x: x + x[0], BATCH),
    "some rows": (lambda m, x: x[1:], BATCH),
    "rows reversed": (lambda m, x: x.flip(0), BATCH),
    "rows listed": (lambda m, x: x[[2, 1, 0]], BATCH),
    "rows joined": (lambda m, x: torch.cat([x, x])[:3], BATCH),
    "rows transposed": (lambda m, x: x.transpose(0, 1), BATCH),
    "added across": (lambda m, x: x + x.transpose(0, 2), BATCH),
    "no keepdim": (lambda m, x: x / x.sum(2), BATCH),
    "layer across": (lambda m, x: m.fc(x.transpose(0, 2)).transpose(0, 2), BATCH),
    "gram": (lambda m, x: x[:, 0] @ x[:, 0].T, BATCH),
    "matrix first": (lambda m, x: m.w @ x[:, 0], BATCH),
    "view for transpose": (lambda m, x: x.transpose(0, 1).reshape(3, 9), BATCH),
    "joined and summed": (lambda m, x: x.view(9, 3).softmax(0).view(3, 9), BATCH),
    "joined and scaled": (lambda m, x: (x.view(-1) * torch.arange(27)).view(3, 9), BATCH),
    "lstm over rows": (lambda m, x: m.lstm(x)[0], "LSTM runs along the batch's axis"),
    "attention over rows": (lambda m, x: m.attention(*[x[:, 0]] * 3)[0], BATCH),
    "constant by row": (lambda m, x: x[:, 0] * m.w, "differs from row to row"),
    "indices": (lambda m, x: x.max(1).indices * x[:, 0], "indices"),
    "weights": (lambda m, x: m.attention(x, x, x)[1], "weights"),
    "two lists": (lambda m, x: x[:, [0, 1], [1, 2]], "several lists"),
    "two results": (lambda m, x: (x, x), "several results"),
    "own backward": (lambda m, x: Reversal.apply(m.fc(x)), "Reversal.apply"),
    "token not expanded": (lambda m, x: torch.cat([m.w[None], x], 1), BATCH),
    "detached": (lambda m, x: x + x.detach(), "detach"),
    "data": (lambda m, x: x + x.data, "detach"),
    "half": (lambda m, x: x.to(torch.half).float(), "float16"),
    "bits": (lambda m, x: x.view(torch.int32), "int32"),
    "weight from x": (lambda m, x: F.linear(x, x[:, 0]), "depends on the input"),
    "matrix norm": (lambda m, x: torch.linalg.norm(x, 2, (1, 2)), "matrix norm"),
    "complex": (lambda m, x: (x * 1j).abs(), "real number"),
    "view after write": (view_read_after_write, IN_PLACE),
    "through a slice": (written_through(lambda y: y[:, 0]), IN_PLACE),
    "through expand": (written_through(lambda y: y[:, None].expand(-1, 1, 3, 3)), IN_PLACE),
    "through contiguous": (written_through(lambda y: y.contiguous().float()), IN_PLACE),
    "through dropout": (written_through(lambda y: F.dropout(y, 0.5, False)), IN_PLACE),
    "through stride": (lambda m, x: x.clone().transpose_(1, 2), "transpose_"),
    "stored in a row": (stored_into(0, lambda y: 1.0), BATCH),
    "stored across": (stored_into((..., 0), lambda y: y.sum(1).T), BATCH),
    "stored twice": (stored_into((..., [1, 1]), lambda y: 2 * y[..., 1:]), "twice"),
    "shifted within": (stored_into((..., 0), lambda y: y[..., 1]), IN_PLACE),
    "behind the back": (lambda m, x: (pair := (Variable(x), x)) and pair[0] * x, "module's own"),
    "added into a part": (added_into_a_part, IN_PLACE),
    "constant after use": (constant_changed_after_use, IN_PLACE),
    "own constant": (lambda m, x: m.v.data.add_(x[:, 0, 0]), IN_PLACE),
    "random constant": (lambda m, x: x * F.dropout(m.v), "dropout"),
    "noise": (lambda m, x: x + torch.randn_like(x), "randn_like"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_function_is_refused_with_its_reason(name):
    function, reason = REFUSED[name]
    with pytest.raises(Unsupported, match=reason):
        graph_of(Calling(function), torch.randn(3, 3, 3))


def test_huge_batch_takes_no_memory():
    for name in "cldnn", "time first", "transformer", "inception":
        model, row = stranger(name)
        assert graphs_of(model, (2**36, *row), CPU, torch.float32)


def test_write_to_a_constant_that_was_not_made_in_full_is_refused():
    def masked(m, x):
        mask = torch.zeros_like(x)
        mask[:, 0] = 1
        return x * mask

    assert_same_function(Calling(masked), torch.randn(4, 3, 3))
    with pytest.raises(Unsupported, match="numbers in place"):
        graphs_of(Calling(masked), (2**20, 3, 3), CPU, torch.float32)


def random_step(rng, values):
    """A call that may or may not keep rows apart, on earlier results picked by their place."""
    first, second = (rng.randrange(-min(len(values), 3), 0) for _ in range(2))
    ndim = max(values[first].ndim, 1)
    dim, other = (rng.randrange(-ndim, ndim) for _ in range(2))
    shape = [*values[first].shape, 1]
    rng.shuffle(shape)
    shape = shape[: rng.randrange(1, len(shape) + 1)] + [-1] * rng.randrange(2)
    function = rng.choice(
        [
            lambda m, a, b: a.transpose(dim, other),
            lambda m, a, b: a.reshape(shape),
            lambda m, a, b: a.squeeze(),
            lambda m, a, b: a.unsqueeze(dim),
            lambda m, a, b: a.flatten(dim),
            lambda m, a, b: a.select(dim, -1),
            lambda m, a, b: a[..., 1:],
            lambda m, a, b: a.sum(dim, other > 0),
            lambda m, a, b: a.softmax(dim),
            lambda m, a, b: a.roll(1, dim),
            lambda m, a, b: a.expand_as(b),
            lambda m, a, b: torch.cat([a, b], dim),
            lambda m, a, b: torch.stack([a, b], dim),
            lambda m, a, b: a * b,
            lambda m, a, b: a @ b,
            lambda m, a, b: a - m.v,
            lambda m, a, b: a * m.w[:, None],
            lambda m, a, b: m.w @ a,
            lambda m, a, b: m.fc(a),
            lambda m, a, b: a.clone().add_(b),
            lambda m, a, b: a.mul_(2),
        ]
    )
    return lambda m, values: function(m, values[first], values[second])


def test_random_program_is_followed_exactly_or_refused():
    rng, followed, model = random.Random(0), 0, Calling(None).double()
    for _ in range(400):
        x, steps = torch.randn(rng.choice((1, 3)), 3, 3, dtype=torch.float64), []

        def program(m, x, steps=steps):
            values = [x]
            for step in steps:
                values.append(step(m, values))
            return values

        with torch.no_grad():
            while len(steps) < 4:
                steps.append(random_step(rng, program(model, x.clone())))
                try:
                    assert program(model, x.clone())[-1].numel()
                except (RuntimeError, IndexError, AssertionError):
                    steps.pop()
        model.function = lambda m, x, program=program: program(m, x)[-1]
        try:
            graph = graph_of(model, x)
        except Unsupported:
            continue
        followed += 1
        torch.testing.assert_close(twin(graph)(x), model(x.clone()))
    assert followed > 60
