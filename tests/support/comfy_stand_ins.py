"""Test-only nodes for the test server, as ComfyUI's own loaders want full-size models."""

import json
import re
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import comfy.sd
import comfy.sdxl_clip
import comfy.supported_models
import comfy.text_encoders.flux
import comfy.text_encoders.sd3_clip
import torch
from comfy.text_encoders import pixart_t5, qwen_image, z_image
from safetensors.torch import load_file, save_file

# ComfyUI recognises SDXL only at full size, so it is told the shape of tiny.sdxl().
SDXL = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 32,
    "channel_mult": [1, 1],
    "num_res_blocks": [1, 1],
    "use_spatial_transformer": True,
    "use_linear_in_transformer": True,
    "transformer_depth": [0, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [0, 0, 1, 1],
    "context_dim": 64,
    "num_classes": "sequential",
    "adm_in_channels": 80,
    "legacy": False,
}
FLUX = {"hidden_size": 128, "num_heads": 1, "depth": 2, "depth_single_blocks": 1, "vec_in_dim": None}
FLUX2 = FLUX | {
    "in_channels": 128,
    "out_channels": 128,
    "patch_size": 1,
    "context_in_dim": 96,
    "mlp_ratio": 3.0,
}
FLUX2 |= {
    "axes_dim": [32] * 4,
    "theta": 2000,
    "txt_ids_dims": [3],
    "guidance_embed": False,
    "qkv_bias": False,
}
FLUX2 |= {"global_modulation": True, "mlp_silu_act": True, "ops_bias": False}
CHROMA = FLUX | {
    "in_channels": 64,
    "out_channels": 64,
    "patch_size": 2,
    "context_in_dim": 32,
    "mlp_ratio": 4.0,
}
CHROMA |= {"axes_dim": [16, 56, 56], "theta": 10000, "txt_ids_dims": [], "qkv_bias": True}
CHROMA |= {"in_dim": 64, "out_dim": 128, "hidden_dim": 32, "n_layers": 1}
Z_IMAGE = {"in_channels": 16, "qk_norm": True, "z_image_modulation": True, "time_scale": 1000.0}
Z_IMAGE |= {
    "ffn_dim_multiplier": 8 / 3,
    "multiple_of": 1,
    "pad_tokens_multiple": 32,
    "axes_lens": [1536, 512, 512],
}
Z_SIZES = {  # of tiny.z_image() and of mini-llm, by their width
    96: {"n_layers": 2, "n_heads": 2, "cap_feat_dim": 32, "axes_dims": [16] * 3, "rope_theta": 256.0},
    256: {"n_layers": 3, "n_heads": 8, "cap_feat_dim": 576, "axes_dims": [8, 12, 12], "rope_theta": 32.0},
}
# The names that ComfyUI's own maps from diffusers leave out.
RENAMED = {"linear_1": "in_layer", "linear_2": "out_layer", "linear": "lin"}
NODE_CLASS_MAPPINGS = {}


def told_its_shape(weights, dtype):
    """Return a model of a family that ComfyUI recognises only at full size, or None for any other."""
    models, names = comfy.supported_models, {}
    if "cap_pad_token" in weights:
        dim = weights["cap_pad_token"].shape[1]
        config = models.ZImage(Z_IMAGE | Z_SIZES[dim] | {"dim": dim})
        names = comfy.utils.z_image_to_diffusers(config.unet_config)
    elif "txt_norm.weight" in weights:
        config = models.QwenImage({"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 32})
        names = {key: key for key in weights}
    elif "single_stream_modulation.linear.weight" in weights:
        config, names = models.Flux2(dict(FLUX2)), comfy.utils.flux_to_diffusers(FLUX2)
    elif "distilled_guidance_layer.in_proj.weight" in weights:
        config, names = models.Chroma(dict(CHROMA)), comfy.utils.flux_to_diffusers(CHROMA)
    else:
        return None
    config.set_inference_dtype(dtype, torch.float32 if dtype.itemsize == 1 else None)
    model, cpu = config.get_model({}), torch.device("cpu")
    if isinstance(config, models.ZImage):  # whose time embedding has the real model's sizes
        for at in (0, 2):
            shape = weights[f"t_embedder.mlp.{at}.weight"].shape
            model.diffusion_model.t_embedder.mlp[at] = comfy.ops.manual_cast.Linear(*shape[::-1], dtype=dtype)
    if isinstance(config, models.Chroma):  # which makes the real model's 344 modulations, and reads the last
        model.diffusion_model.distilled_guidance_layer.register_forward_hook(lambda _, __, out: out[:, :29])
    model.diffusion_model.pos_embed_max_size = 4  # so that Build samples small pictures, as for the tiny SD3
    held = {
        key: torch.full(weight.shape, torch.nan) for key, weight in model.diffusion_model.state_dict().items()
    }
    for key, weight in weights.items():
        renamed = ".".join(RENAMED.get(part, part) for part in key.split("."))
        target = names.get(key.replace("time_guidance_embed", "time_text_embed"), renamed)
        name, part, change = (target, None, None) if isinstance(target, str) else (*target, None)[:3]
        (held[name].narrow(*part) if part else held[name]).copy_(change(weight) if change else weight)
    assert not [key for key, weight in held.items() if weight.isnan().any()]
    model.diffusion_model.load_state_dict(held)
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


def ours(module):
    (pack,) = (name for name in list(sys.modules) if name.endswith("glyph-safe"))
    return import_module(f"{pack}.{module}")


def node(inputs, outputs=()):
    def register(function):
        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": {k: (v, {}) for k, v in inputs.items()}}),
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "run": lambda _, **given: function(**given),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)
        return function

    return register


@node({"path": "STRING", "precision": "STRING"}, ("MODEL",))
def TestModel(path, precision):
    """`path` has diffusers' keys. `precision` is one of torch's types, or of STORED."""
    return (STORED.get(precision, lambda model: model)(loaded(path, precision)),)


def loaded(path, precision):
    weights, dtype = load_file(path), getattr(torch, precision, torch.float32)
    if patcher := told_its_shape(weights, dtype):
        return patcher
    if "conv_in.weight" in weights:
        config, cpu = comfy.supported_models.SDXL(SDXL), torch.device("cpu")
        config.unet_config["num_head_channels"] = 16
        config.set_inference_dtype(dtype, None)
        model, names = config.get_model({}), comfy.utils.unet_to_diffusers(SDXL)
        model.diffusion_model.load_state_dict({names[key]: weight for key, weight in weights.items()})
        return comfy.model_patcher.ModelPatcher(model, cpu, cpu)
    return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": dtype})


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
    patcher.model.diffusion_model = NunchakuWrapper(patcher.model.diffusion_model)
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


@node({"model": "MODEL"}, ("*",))
def TestRead(model):
    weights = ours("comfy_nodes.weights")
    return (weights.Weights(model, weights.family_of(model)).read("context_embedder"),)


@node({"model": "MODEL", "path": "STRING"}, ("*",))
def TestPredict(model, path):
    """The velocity as Build sees it, for a file's `noisy`, `times` and `tokens`."""
    module, given = ours("comfy_nodes.building"), load_file(path)
    denoiser = module.ComfyDenoiser(model, module.Weights(model, module.family_of(model)), None)
    text = ours("adapters.encoded_prompts").EncodedPrompts.unmasked(given["tokens"], given.get("pooled"))
    denoiser.load()
    # A sampler passes the model's wrappers on in this way.
    model.model.apply_model = partial(
        model.model.apply_model, transformer_options={"wrappers": model.wrappers}
    )
    try:
        return (denoiser.predict(given["noisy"], given["times"], text),)
    finally:
        del model.model.apply_model


@node({"model": "MODEL", "path": "STRING"}, ("*",))
def TestGradient(model, path):
    """The gradient of that velocity's size with respect to the tokens, as Build takes it."""
    module, backward, network = (
        ours("comfy_nodes.building"),
        ours("comfy_nodes.backward"),
        model.model.diffusion_model,
    )
    denoiser = module.ComfyDenoiser(model, module.Weights(model, module.family_of(model)), None)
    denoiser.load()
    with torch.inference_mode(False), backward.frozen_layers(network), backward.differentiable(network):
        given = load_file(path)
        text = ours("adapters.encoded_prompts").EncodedPrompts.unmasked(
            given["tokens"].requires_grad_(), given["pooled"]
        )
        return torch.autograd.grad(denoiser.predict(given["noisy"], given["times"], text).norm(), text.tokens)


@node({"model": "MODEL", "path": "STRING"})
def TestWeights(model, path):
    """Saves the weights as a sampler would meet them, in ComfyUI's own layout."""
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    weights = model.model.diffusion_model.state_dict()
    save_file({f"model.diffusion_model.{key}": value.contiguous() for key, value in weights.items()}, path)
    return ()


@node({"clip": "CLIP", "name": "STRING"}, ("*",))
def TestClipWeight(clip, name):
    comfy.model_management.load_models_gpu([clip.patcher], force_full_load=True)
    return (clip.cond_stage_model.state_dict()[f"clip_g.transformer.{name}.weight"].clone(),)


@node({"clip": "CLIP", "text": "STRING"}, ("*",))
def TestEncode(clip, text):
    return (clip.encode(text),)


class MiniTokenizer:
    def __init__(self, **_):
        self.t5xxl = comfy.text_encoders.sd3_clip.T5XXLTokenizer(min_length=32)

    def tokenize_with_weights(self, text, *_, **__):
        return {"l": [[(0, 1.0), (1, 1.0)]], "t5xxl": self.t5xxl.tokenize_with_weights(text)}


class MiniEncoder(comfy.text_encoders.sd3_clip.SD3ClipModel):
    """The miniature's T5 as ComfyUI's own, in SD3's layout. Its CLIPs give two tokens of zeros."""

    def __init__(self, **options):
        super().__init__(clip_l=False, clip_g=False, **options)
        self.clip_l = SimpleNamespace(set_clip_options=lambda _: None, reset_clip_options=lambda: None)

    def encode_token_weights(self, tokens):
        encoded = self.t5xxl.encode_token_weights(tokens["t5xxl"])[0]
        return torch.cat([torch.zeros(1, 2, 512), encoded], 1), torch.zeros(1, 16)


@cache
def mini_clip(folder):
    config = json.loads(Path(folder, "text_encoder_3", "config.json").read_text())
    target = comfy.supported_models_base.ClipTarget(MiniTokenizer, MiniEncoder)
    clip = comfy.sd.CLIP(target, model_options={"t5xxl_model_config": config, "dtype": torch.float32})
    assert not clip.cond_stage_model.t5xxl.load_sd(load_file(f"{folder}/text_encoder_3/model.safetensors"))[0]
    return clip


@node({"folder": "STRING", "precision": "STRING"}, ("MODEL", "CLIP", "VAE"))
def TestMiniature(folder, precision):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(folder, subfolder="vae")
    wrapped = SimpleNamespace(
        decode=lambda latent: (vae.decode(latent).sample / 2 + 0.5).clamp(0, 1).movedim(1, 3),
        encode=lambda pixels: vae.encode(2 * pixels.movedim(3, 1) - 1).latent_dist.mean,
        spacial_compression_encode=lambda: 8,
    )
    (model,) = TestModel(f"{folder}/transformer/diffusion_pytorch_model.safetensors", precision)
    return model, mini_clip(folder), wrapped


@node({"family": "STRING"}, ("CLIP",))
def TestClip(family):
    """ComfyUI's own tokenizers and encoders, narrow and with random weights.

    After the family may come `long`, for Long-CLIP, or one of torch's types.
    """
    family, _, kind = family.partition(" ")
    clip = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1}
    options = {"clip_l_model_config": clip, "clip_g_model_config": clip, "t5xxl_model_config": t5}
    if family == "sd3":  # whose CLIP tokens are always padded to this width
        t5["d_model"] = 4096
    if kind == "long":
        options["clip_l_model_config"] = clip | {"max_position_embeddings": 248}
    causal = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    depth = {"num_hidden_layers": 28 if family == "flux2" else 3}
    options |= {f"{name}_model_config": causal | depth for name in ("qwen3_4b", "qwen25_7b")}
    parts = {
        "z-image": (z_image.ZImageTokenizer, z_image.te()),
        "qwen-image": (qwen_image.QwenImageTokenizer, qwen_image.te()),
        "flux2": (comfy.text_encoders.flux.KleinTokenizer, comfy.text_encoders.flux.klein_te()),
        "chroma": (pixart_t5.PixArtTokenizer, pixart_t5.pixart_te()),
        "sd3": (comfy.text_encoders.sd3_clip.SD3Tokenizer, comfy.text_encoders.sd3_clip.SD3ClipModel),
        "sdxl": (comfy.sdxl_clip.SDXLTokenizer, comfy.sdxl_clip.SDXLClipModel),
        "flux": (comfy.text_encoders.flux.FluxTokenizer, comfy.text_encoders.flux.FluxClipModel),
    }
    target = comfy.supported_models_base.ClipTarget(*parts[family])
    lengths = {"clip_l_max_length": 248} if kind == "long" else {}
    dtype = torch.float32 if kind in ("", "long") else getattr(torch, kind)
    made = comfy.sd.CLIP(target, tokenizer_data=lengths, model_options={**options, "dtype": dtype})
    generator = torch.Generator().manual_seed(0)
    for name, weight in made.cond_stage_model.named_parameters():
        if ".visual." in name:  # Qwen's vision tower has one size, and is never run
            weight.data = torch.empty(0)
            continue
        weight.data = (0.2 * torch.randn(weight.shape, generator=generator)).to(dtype)
    return (made,)


@node({"clip": "CLIP", "family": "STRING", "width": "INT", "word": "STRING", "templates": "STRING"})
def TestTokens(clip, family, width, word, templates):
    """For each segment and prompt: what the Build node takes for the word's tokens, and their error."""
    encoders = ours("comfy_nodes.encoder")
    prompts = [template.replace('""', f'"{word}"') for template in json.loads(templates)]
    examples = [encoders.Example(word, t, p, p) for t, p in zip(json.loads(templates), prompts, strict=True)]
    encoder = encoders.Encoder(clip, ours("adapters.families").FAMILIES[family], width)
    names = {"sdxl": ["clip_g"], "flux": ["t5xxl"], "sd3": ["clip_g", "t5xxl"]}[family]
    found, starts = [], [0] * len(prompts)
    for name, segment, ids in zip(names, encoder.segments(examples), encoder.ids(prompts), strict=True):
        for at, (prompt, mask) in enumerate(zip(prompts, segment.in_word, strict=True)):
            alone = clip.encode(prompt)[0][starts[at] + mask.nonzero()[:, 0]]
            error = (alone - segment.tokens[at][mask]).norm() / alone.norm()
            found.append(
                [getattr(clip.tokenizer, name).tokenizer.decode(ids[at][mask]).strip(), error.item()]
            )
            starts[at] += int((mask | segment.around[at]).sum())
    return {"ui": {"found": found}}


@node({"clip": "CLIP", "family": "STRING", "width": "INT", "prompts": "STRING", "halves": "STRING"})
def TestBatches(clip, family, width, prompts, halves):
    """How Build's batches compare with the stock node's prompts, on a device that is quick in `halves`."""
    family, prompts, calls = ours("adapters.families").FAMILIES[family], json.loads(prompts), []
    quick = [getattr(torch, name) for name in halves.split()]
    with patch.object(ours("comfy_nodes.batching"), "quick_halves", lambda _: quick):
        encoder = ours("comfy_nodes.encoder").Encoder(clip, family, width)
    last = [it for it in clip.cond_stage_model.children() if hasattr(it, "transformer")][-1]
    with last.register_forward_hook(lambda *_: calls.append(1)):
        batched = encoder.encode(prompts)
    errors = []
    for prompt, found in zip(prompts, batched, strict=True):
        tokens, pooled = clip.encode_from_tokens(clip.tokenize(prompt), return_pooled=True)
        errors.append((found.tokens[:, -tokens.shape[1] :].dist(tokens) / tokens.norm()).item())
        errors += [] if pooled is None else [(found.pooled.dist(pooled) / pooled.norm()).item()]
    return {"ui": {"found": [{"calls": len(calls), "error": max(errors), "precision": encoder.precision}]}}


@node({"clip": "CLIP", "family": "STRING", "width": "INT"})
def TestRoles(clip, family, width):
    """What the gate takes for a word's tokens, and whether another word first changes the state there."""
    states = ours("training.gate.states")
    encoder = ours("comfy_nodes.encoder").Encoder(clip, ours("adapters.families").FAMILIES[family], width)
    text = 'A (tall) mug, "my Gorram"'
    (roles,) = states.token_roles(encoder.ids, [states.Prompt(text, (15, 24), (), (("gorram", (18, 24)),))])
    one, other = (each.tokens[0] for each in encoder.encode([text, text.replace("Gorram", "Ham")]))
    tokenizer = getattr(clip.tokenizer, clip.tokenizer.clip).tokenizer
    found = {
        "word": tokenizer.decode(encoder.ids([text])[0][0][roles >= 0]).strip(),
        "lengths": [len(roles), len(one)],
        "first": int((roles >= 0).nonzero()[0]),
        "moved": next(
            at
            for at, pair in enumerate(zip(one, other, strict=False))
            if not torch.allclose(*pair, atol=1e-4)
        ),
    }
    return {"ui": {"found": [found]}}


@node({"model": "MODEL", "stage": "STRING"}, ("MODEL",))
def TestCancel(model, stage):
    """Presses Cancel when the next node is half through a stage. Until then, that tells of every step."""
    progress, undo = ours("comfy_nodes.progress"), ExitStack()

    def tell(text, told=progress._tell):
        told(text)
        if stage in text and int(re.search(r"(\d+)%", text)[1]) >= 50:
            undo.close()
            comfy.model_management.interrupt_current_processing()

    undo.enter_context(patch.multiple(progress, PAUSE=0, _tell=tell))
    return (model,)


@node({"model": "MODEL", "conditioning": "CONDITIONING"}, ("*",))
def TestGuider(model, conditioning):
    """Stands for a sampler, which the tiny SDXL cannot feed."""
    return (len(conditioning),)


@node({"path": "STRING"}, ("IMAGE",))
def TestImages(path):
    return (load_file(path)["value"],)


@node({"value": "*", "path": "STRING"})
def TestKeep(value, path):
    if not isinstance(value, torch.Tensor):
        return {"ui": {"value": [value]}}
    save_file({"value": value.contiguous()}, path)
    return ()


@node({"images": "IMAGE", "prompt": "STRING", "seconds": "FLOAT", "fail": "BOOLEAN"}, ("IMAGE",))
def TestTrouble(images, prompt, seconds, fail):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.05)
    if fail:
        raise RuntimeError(f"Out of paint\nfor {prompt}")
    return (images,)
