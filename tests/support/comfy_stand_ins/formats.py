"""Each function stores a loaded model as some quantised format, or some loader, does."""

import comfy.model_base
import comfy.sd
import torch


def linear_layers(patcher):
    return [layer for layer in patcher.model.modules() if isinstance(layer, torch.nn.Linear)]


def scaled_fp8(patcher):
    weights = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for key, weight in patcher.model.diffusion_model.state_dict().items():
        weights[key] = weight
        if weight.ndim == 2:
            weights[key.removesuffix("weight") + "scale_weight"] = scale = weight.abs().max() / 448
            weights[key] = (weight / scale).to(torch.float8_e4m3fn)
    return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.float32})


def fast_fp8(patcher):
    """A card that multiplies in fp8 rounds each layer's input too, and cuts it off at 448."""

    def rounded(values):
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()

    for layer in linear_layers(dynamic_fp8(patcher)):
        weight = rounded(layer.weight)
        layer.forward = lambda x, weight=weight, bias=layer.bias: rounded(x) @ weight.T + bias
    return patcher


def dynamic_fp8(patcher):
    """Dynamic VRAM needs a card. It leaves each weight as its file has it, and notes the model's type."""
    for layer in linear_layers(patcher):
        layer.weight_comfy_model_dtype = torch.float8_e4m3fn
    return patcher


def gguf(patcher):
    for layer in linear_layers(patcher):
        scale = layer.weight.abs().max() / 127
        layer._parameters["weight"] = Gguf((layer.weight / scale).round().char(), "Q8", layer.weight.shape)
        layer.weight.patches = [1.0]
        layer.get_weight = lambda weight, dtype, scale=scale: weight.to(dtype) * scale + sum(weight.patches)
    return patcher


def packed(patcher):
    """As in NF4, the weight has neither its own shape nor its values."""
    layer = patcher.model.diffusion_model.context_embedder
    weight, layer.weight = layer.weight, torch.nn.Parameter(torch.zeros(9, 1).byte(), requires_grad=False)
    layer.forward = lambda states: torch.nn.functional.linear(states, weight, layer.bias)
    return patcher


def fused(patcher):
    """As in a compiled model, the layer's hooks do not run."""
    layer = dynamic_fp8(patcher).model.diffusion_model.context_embedder
    layer._call_impl = layer.forward
    return patcher


def no_backward(patcher):
    def fail(*_):
        raise torch.OutOfMemoryError

    def watch(_, __, output):
        if output.requires_grad:
            output.register_hook(fail)

    patcher.model.diffusion_model.final_layer.register_forward_hook(watch)
    return patcher


class NunchakuWrapper(torch.nn.Module):
    """Of a FLUX, Nunchaku shows only the layers outside the blocks, and under diffusers' names."""

    def __init__(self, network):
        super().__init__()
        self.model, self.dtype, self.forward = torch.nn.Module(), torch.float32, network.forward
        self.model.context_embedder = getattr(network, "txt_in", None) or network.context_embedder


def nunchaku(patcher):
    model = patcher.model
    if isinstance(model, comfy.model_base.QwenImage):  # which it subclasses, with blocks of its own
        model.__class__ = type("NunchakuQwenImage", (type(model),), {})
    else:
        model.diffusion_model = NunchakuWrapper(model.diffusion_model)
    return patcher


STORED = {
    each.__name__: each
    for each in (scaled_fp8, fast_fp8, dynamic_fp8, gguf, packed, fused, no_backward, nunchaku)
}


class Gguf(torch.Tensor):
    """As much of ComfyUI-GGUF's tensor as glyphsafe relies on."""

    patches = ()

    def __new__(cls, data, tensor_type, tensor_shape):
        made = data.as_subclass(cls)
        made.tensor_type, made.tensor_shape = tensor_type, tensor_shape
        return made
