"""Make backward passes work through a ComfyUI model, whose weights may be quantised or offloaded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.quant_ops
import torch
from torch.overrides import TorchFunctionMode

Forward = Callable[[torch.Tensor], torch.Tensor]
ROTATE = "apply_rope_split_half"  # in comfy_kitchen


@contextmanager
def frozen_layers(network: torch.nn.Module) -> Iterator[None]:
    """Inside the block, a linear layer that dequantises its weight on each call does so again in backward.

    Otherwise autograd would keep every dequantised weight, and use all the memory that quantising saves.
    """
    with ExitStack() as undo:
        for layer in network.modules():
            if hasattr(layer, "in_features") and "forward" not in vars(layer):
                layer.forward = partial(_forward, layer, layer.forward)
                undo.callback(vars(layer).pop, "forward")
        yield


@contextmanager
def differentiable(network: Any) -> Iterator[None]:
    """Make the other layers ready for a backward pass. No weight is changed."""
    with ExitStack() as undo:
        undo.callback(setattr, comfy.model_management, "in_training", comfy.model_management.in_training)
        comfy.model_management.in_training = True  # which chooses kernels that have a backward pass
        # ERNIE-Image uses this kernel even then, and it has none.
        if rotate := getattr(kitchen := getattr(comfy.quant_ops, "ck", None), ROTATE, None):
            undo.callback(setattr, kitchen, ROTATE, rotate)
            setattr(kitchen, ROTATE, _rotate_halves)
        for module in network.modules():
            if not _unpacks(module):
                for held in (module._parameters, module._buffers):
                    undo.callback(held.update, dict(held))
                    held.update({name: _ordinary(it) for name, it in held.items() if it is not None})
            if isinstance(module, torch.nn.Conv2d) and _casts(module) and "forward" not in vars(module):
                module.forward = partial(_convolve, module.forward)  # type: ignore[method-assign]
                undo.callback(vars(module).pop, "forward")
            # FLUX's blocks add to their input in place, after a norm has kept it for the backward pass.
            if isinstance(module, torch.nn.LayerNorm):
                undo.enter_context(module.register_forward_pre_hook(lambda _, given: given[0].clone()))
        yield


def _rotate_halves(queries: torch.Tensor, keys: torch.Tensor, turns: torch.Tensor) -> list[torch.Tensor]:
    """Apply RoPE to states [..., width]. `turns` [..., width / 2, 2, 2] pair the two halves' channels."""
    rotated = []
    for states in (queries, keys):
        first, second = states.to(turns.dtype)[..., None].chunk(2, -2)
        rotated.append((turns[..., 0] * first + turns[..., 1] * second).mT.flatten(-2).to(states.dtype))
    return rotated


def _unpacks(layer: Any) -> bool:
    """Tell whether this is a linear layer that does not use its weight as it is stored."""
    if not hasattr(layer, "in_features"):
        return False
    return _casts(layer) or type(getattr(layer, "weight", None)) is not torch.nn.Parameter


def _casts(layer: Any) -> bool:
    return bool(getattr(layer, "comfy_cast_weights", False) or getattr(layer, "weight_function", ()))


def _forward(layer: Any, forward: Forward, states: torch.Tensor) -> torch.Tensor:
    return _Frozen.apply(states, forward) if _unpacks(layer) else forward(states)


class _Frozen(torch.autograd.Function):
    """The layer itself runs in inference mode, as ComfyUI made its buffers in that and writes to them."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, forward: Forward) -> torch.Tensor:
        context.layer, context.blank = forward, states.new_zeros(1, states.shape[-1])
        with torch.inference_mode():
            output = forward(states)
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        with torch.inference_mode(), _TimesWeight(gradient) as caught:
            context.layer(context.blank)
        if caught.product is None:
            raise RuntimeError("a layer hides its weight")
        return caught.product.clone(), None


class _TimesWeight(TorchFunctionMode):
    """Multiplies a gradient by the weight that a layer dequantises, whatever its format."""

    def __init__(self, gradient: torch.Tensor) -> None:
        super().__init__()
        self._gradient = gradient
        self.product: torch.Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            self.product = self._gradient @ _plain(args[1]).to(self._gradient)
        return function(*args, **(kwargs or {}))


def _convolve(forward: Forward, states: torch.Tensor) -> torch.Tensor:
    copied = _CopiedWeights(torch.is_grad_enabled())
    with torch.inference_mode(), copied:
        return forward(states)


class _CopiedWeights(TorchFunctionMode):
    """Gives a convolution copies of its weights, as dynamic VRAM lends its memory for one call only."""

    def __init__(self, with_gradient: bool) -> None:
        super().__init__()
        self._with_gradient = with_gradient

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.nn.functional.conv2d:
            return function(*args, **(kwargs or {}))
        with torch.inference_mode(False), torch.set_grad_enabled(self._with_gradient):
            rest: list[Any] = [each.clone() if isinstance(each, torch.Tensor) else each for each in args[1:]]
            return function(args[0], *rest, **(kwargs or {}))


def _plain(weight: Any) -> torch.Tensor:
    return weight.dequantize() if hasattr(weight, "_qdata") else weight.as_subclass(torch.Tensor)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory as a tensor that autograd accepts. ComfyUI makes inference tensors."""
    data = tensor.as_subclass(torch.Tensor)
    same = torch.empty(0, dtype=data.dtype, device=data.device)
    same.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())
    same = same if type(tensor) is torch.nn.Parameter else same.as_subclass(type(tensor))
    vars(same).update(vars(tensor))  # in which ComfyUI and its loaders keep their own attributes
    return same
