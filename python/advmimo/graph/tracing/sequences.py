"""The functions behind `nn.LSTM`, `nn.GRU` and attention."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from advmimo.graph.ops.attention import Attention, MultiheadAttention
from advmimo.graph.ops.base import ALONG_THE_BATCH, Unsupported
from advmimo.graph.ops.layout import Dropout
from advmimo.graph.ops.recurrent import GRU, LSTM, Recurrent, Returns
from advmimo.graph.tracing.recording import Traced
from advmimo.graph.tracing.rules import Operand, first_traced, row_of, rule, traced

_RESULTS: tuple[Returns, ...] = ("sequence", "hidden", "cell")


def _recurrent(
    kind: type[Recurrent],
    x: Operand,
    start: Operand | Sequence[Operand],
    weights: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Sequence[Traced]:
    """A node for each result, of which the graph keeps those that are read."""
    Dropout.from_call(dropout, training)
    states = list(start) if isinstance(start, Sequence) else [start]
    like = first_traced([x, *states])
    if isinstance(x, Traced) and x.batch != (not batch_first):
        raise Unsupported(f"its {kind.__name__} runs along the batch's axis; see its batch_first")
    _check_constant(weights)
    steps = traced(x, like, int(not batch_first))
    is_zero = all(isinstance(s, Tensor) and not row_of(s, like, 1).any() for s in states)
    given = [] if is_zero else [traced(state, like, 1) for state in states]
    make = partial(kind, tuple(weights), has_biases, num_layers, bidirectional, dropout=dropout)
    return tuple(
        steps.then(make(returns), *given, batch=None if returns == "sequence" else 1)
        for returns in _RESULTS[: 1 + kind.states]
    )


rule("lstm")(partial(_recurrent, LSTM))
rule("gru")(partial(_recurrent, GRU))


@rule("scaled_dot_product_attention")
def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Traced:
    Dropout.from_call(dropout_p, True)
    _check_constant([attn_mask])
    like = first_traced([query, key, value])
    if like.batch or like.ndim < 3:
        raise Unsupported(ALONG_THE_BATCH)
    if attn_mask is not None and attn_mask.ndim > 2:
        attn_mask = attn_mask.unsqueeze(-3)
    first, *others = (traced(each, like, 0) for each in (query, key, value))
    return first.then(Attention(1, attn_mask, is_causal, scale), *others)


@rule("multi_head_attention_forward")
def _multihead_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *,
    training: bool,
    need_weights: bool,
    attn_mask: Tensor | None,
    is_causal: bool,
    use_separate_proj_weight: bool,
    average_attn_weights: bool,
    q_proj_weight: Tensor | None,
    k_proj_weight: Tensor | None,
    v_proj_weight: Tensor | None,
    **others: object,
) -> tuple[Traced, Traced | None]:
    Dropout.from_call(dropout_p, training)
    others |= {"bias_k": bias_k, "bias_v": bias_v, "add_zero_attn": add_zero_attn or None}
    if given := [name for name, option in others.items() if option is not None]:
        raise Unsupported(f"its MultiheadAttention has {given[0]}")
    like = first_traced([query, key, value])
    if like.batch != 1 or like.ndim != 3:
        raise Unsupported("its MultiheadAttention runs along the batch's axis; see its batch_first")
    apart = q_proj_weight, k_proj_weight, v_proj_weight
    weights = (None, *apart) if use_separate_proj_weight else (in_proj_weight, None, None, None)
    tensors = (*weights, in_proj_bias, out_proj_weight, out_proj_bias)
    _check_constant([*tensors, attn_mask])
    # Where it can, torch trusts the hint and drops the mask.
    is_causal = is_causal and not need_weights
    mask = None if is_causal else attn_mask
    if mask is not None and mask.ndim != 2:
        raise Unsupported("its MultiheadAttention has a mask for each row")
    mask = mask if mask is None or mask.is_floating_point() else ~mask
    op = MultiheadAttention(num_heads, mask, is_causal, None, dropout_p, *tensors)
    first, *rest = (traced(each, like, 1) for each in (query, key, value))
    result = first.then(op, *rest)
    if not need_weights:
        return result, None
    heads = () if average_attn_weights else (num_heads,)
    scores = like.recording.constant(
        out_proj_weight.new_empty(()).expand(*heads, query.shape[0], key.shape[0]), 0
    )
    return result, scores.unreadable("it uses the weights that its MultiheadAttention gives")


def _check_constant(tensors: Sequence[object]) -> None:
    if any(isinstance(each, Traced) for each in tensors):
        raise Unsupported("it has a weight or a mask that depends on the input")
