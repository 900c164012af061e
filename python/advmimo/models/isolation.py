"""Running a user's model for an attack, and leaving it as it was."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from advmimo.arrays import all_finite, can_read, check_finite
from advmimo.errors import InputError
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.models.modes import held_in_eval

Model = Callable[[Tensor], Tensor]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Eval mode inside; afterwards each submodule has its own mode again.

    The modules behind a plain callable cannot be listed, so each is switched as it is called.
    """
    with ExitStack() as stack:
        owner = owning_module(model)
        if owner is not None:
            _switch_to_eval(owner, stack)
        else:
            hook = SwitchOnCall(stack)
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(hook))
        yield


class SwitchOnCall:
    """A global hook that keeps the modules which this thread calls in eval mode, for `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._thread = stack, threading.get_ident()
        self._seen: set[nn.Module] = set()

    def __call__(self, module: nn.Module, inputs: Sequence[object]) -> None:
        if threading.get_ident() == self._thread and module not in self._seen:
            self._seen.update(module.modules())
            _check_precision(module, inputs)
            check_weights(module)
            _switch_to_eval(module, self._stack)


def eager(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """The function, kept from `torch.compile`. Outside that, torch's compiler is not loaded."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def is_untouched(module: nn.Module) -> bool:
    """No hook, which the kernel would not call, and no `forward` or way to eval mode replaced."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or "train" in own
        or "eval" in own
    )


def owning_module(model: Model) -> nn.Module | None:
    """The model, or the module of which it is a method."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


def named_weights(model: Model) -> list[tuple[str, Tensor]]:
    """The model's numbers that must be finite."""
    owner = owning_module(model)
    if owner is None:
        return []
    # Other buffers may hold infinity on purpose, as an attention mask does.
    statistics = (item for item in owner.named_buffers() if "running_" in item[0])
    return [
        (name, tensor)
        for name, tensor in chain(owner.named_parameters(), statistics)
        if _is_inexact(tensor) and not nn.parameter.is_lazy(tensor)
    ]


def weight_dtype(model: Model) -> torch.dtype | None:
    """A real one, also for complex weights."""
    owner = owning_module(model)
    parameters = owner.parameters() if owner is not None else ()
    return next((each.dtype.to_real() for each in parameters if _is_inexact(each)), None)


def input_dtype(of_weights: torch.dtype | None, x: Tensor) -> torch.dtype:
    """In which a model with that `weight_dtype` is given x."""
    dtype = of_weights or x.dtype
    return torch.promote_types(dtype, torch.complex64) if x.is_complex() else dtype


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def check_weights(model: Model) -> None:
    weights = named_weights(model)
    if not weights or not can_read(weights[0][1]):
        return
    # No `detach` here: inside a callable it would count as the model's own.
    if all_finite(nn.utils.get_total_norm([tensor for _, tensor in weights], 1)):
        return
    for name, tensor in weights:
        check_finite(tensor.detach(), f"the model's {name}")


@contextmanager
def differentiable(model: Model) -> Iterator[None]:
    """Autograd works inside, even under `no_grad` or `inference_mode`."""
    owner = owning_module(model)
    tensors = chain(owner.parameters(), owner.buffers()) if owner is not None else ()
    needs_copies = torch.is_inference_mode_enabled() or any(t.is_inference() for t in tensors)
    copying = _CopyInferenceTensors() if needs_copies else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), copying:
        yield


class _CopyInferenceTensors(Interceptor):
    """Autograd refuses to save a tensor that was made in inference mode, but takes a copy."""

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if func is Tensor.data_ptr:
            return func(*args)  # A copy's would be the address of freed memory.
        return func(*map(_copied, args), **{k: _copied(v) for k, v in kwargs.items()})


def _copied(value: object) -> object:
    if isinstance(value, Tensor) and value.is_inference():
        return value.clone()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value  # type: ignore[call-arg,call-overload]


def _check_precision(module: nn.Module, inputs: Sequence[object]) -> None:
    given = inputs[0].dtype if inputs and isinstance(inputs[0], Tensor) else None
    standard = type(module).__module__.startswith("torch.nn.")
    if given == torch.float64 and standard and weight_dtype(module) == torch.float32:
        raise InputError(
            "the callable passes float64 to a float32 module; "
            "give x as float32, or give the module itself as the model"
        )


def _switch_to_eval(module: nn.Module, stack: ExitStack) -> None:
    recurrent = (part for part in module.modules() if isinstance(part, nn.RNNBase))
    if any(weight.is_cuda for part in recurrent for weight in part.parameters()):
        # cuDNN's recurrent layers have no backward pass in eval mode.
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
    stack.enter_context(held_in_eval(module))
