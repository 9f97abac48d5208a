"""Test-only nodes for the test server, as ComfyUI's own loaders want full-size models."""

import json
import sys
import time
from types import SimpleNamespace

import comfy.sd
import comfy.sdxl_clip
import comfy.supported_models
import comfy.text_encoders.flux
import comfy.text_encoders.sd3_clip
import torch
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
NODE_CLASS_MAPPINGS = {}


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
    """`path` has diffusers' keys. Besides torch's dtypes, `precision` may be scaled_fp8, gguf or packed."""
    weights, dtype = load_file(path), getattr(torch, precision, torch.float32)
    if "conv_in.weight" in weights:
        config, cpu = comfy.supported_models.SDXL(SDXL), torch.device("cpu")
        config.unet_config["num_head_channels"] = 16
        config.set_inference_dtype(dtype, None)
        model, names = config.get_model({}), comfy.utils.unet_to_diffusers(SDXL)
        model.diffusion_model.load_state_dict({names[key]: weight for key, weight in weights.items()})
        return (comfy.model_patcher.ModelPatcher(model, cpu, cpu),)
    patcher = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": dtype})
    if precision == "scaled_fp8":
        weights = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
        for key, weight in patcher.model.diffusion_model.state_dict().items():
            weights[key] = weight
            if weight.ndim == 2 and "context" in key:
                weights[key.removesuffix("weight") + "scale_weight"] = scale = weight.abs().max() / 448
                weights[key] = (weight / scale).to(torch.float8_e4m3fn)
        patcher = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": dtype})
    if precision == "packed":
        layer = patcher.model.diffusion_model.context_embedder
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.uint8), requires_grad=False)
    if precision == "gguf":
        layer = patcher.model.diffusion_model.context_embedder
        layer._parameters["weight"] = Gguf((400 * layer.weight).round().char(), "Q8", layer.weight.shape)
        layer.weight.patches = [1.0]
        layer.get_weight = lambda weight, dtype: weight.to(dtype) / 400 + sum(weight.patches)
    return (patcher,)


class Gguf(torch.Tensor):
    """As much of ComfyUI-GGUF's tensor as glyphsafe relies on."""

    patches = ()

    def __new__(cls, data, tensor_type, tensor_shape):
        made = data.as_subclass(cls)
        made.tensor_type, made.tensor_shape = tensor_type, tensor_shape
        return made


@node({"model": "MODEL"}, ("*",))
def TestRead(model):
    (pack,) = (name for name in list(sys.modules) if name.endswith("glyph-safe"))
    weights = __import__(f"{pack}.comfy_nodes.weights", fromlist=["Weights"])
    return (weights.Weights(model, weights.family_of(model)).read("context_embedder"),)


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


class MiniClip:
    """The miniature's encoders, behind ComfyUI's own T5 tokenizer and the layout of its SD3 encoder."""

    def __init__(self, folder):
        from transformers import T5EncoderModel

        self.t5 = T5EncoderModel.from_pretrained(folder, subfolder="text_encoder_3")
        self.tokenizer = comfy.text_encoders.sd3_clip.T5XXLTokenizer(min_length=32)
        self.cond_stage_model = SimpleNamespace(clip_l=True, clip_g=None, t5xxl=self.t5)

    def tokenize(self, text):
        return {"l": [[(0, 1.0), (1, 1.0)]], "t5xxl": self.tokenizer.tokenize_with_weights(text)}

    def encode_from_tokens(self, tokens, return_pooled=False):
        encoded = self.t5(torch.tensor([[token for token, _ in chunk] for chunk in tokens["t5xxl"]]))[0]
        joined = torch.cat([torch.zeros(2 * len(tokens["l"]), 512), encoded.flatten(0, 1)])[None]
        return (joined, torch.zeros(1, 16)) if return_pooled else joined

    def encode_from_tokens_scheduled(self, tokens):
        return [[self.encode_from_tokens(tokens), {"pooled_output": torch.zeros(1, 16)}]]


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
    return model, MiniClip(folder), wrapped


@node({"family": "STRING"}, ("CLIP",))
def TestClip(family):
    """ComfyUI's own tokenizers and encoders, narrow and with random weights."""
    clip = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1}
    options = {"clip_l_model_config": clip, "clip_g_model_config": clip, "t5xxl_model_config": t5}
    parts = {
        "sdxl": (comfy.sdxl_clip.SDXLTokenizer, comfy.sdxl_clip.SDXLClipModel),
        "flux": (comfy.text_encoders.flux.FluxTokenizer, comfy.text_encoders.flux.FluxClipModel),
    }
    target = comfy.supported_models_base.ClipTarget(*parts[family])
    made = comfy.sd.CLIP(target, model_options={**options, "dtype": torch.float32})
    generator = torch.Generator().manual_seed(0)
    for weight in made.cond_stage_model.parameters():
        weight.data = 0.2 * torch.randn(weight.shape, generator=generator)
    return (made,)


@node({"clip": "CLIP", "family": "STRING", "width": "INT", "word": "STRING", "templates": "STRING"})
def TestTokens(clip, family, width, word, templates):
    """For each prompt: what the Build node takes for the word's tokens, and its batch's error."""
    (pack,) = (name for name in list(sys.modules) if name.endswith("glyph-safe"))
    encoders = __import__(f"{pack}.comfy_nodes.encoder", fromlist=["Encoder"])
    prompts = [template.replace('""', f'"{word}"') for template in json.loads(templates)]
    examples = [encoders.Example(word, t, p, p) for t, p in zip(json.loads(templates), prompts, strict=True)]
    encoder = encoders.Encoder(clip, sys.modules[f"{pack}.adapters.families"].FAMILIES[family], width)
    rows = [row for segment in encoder.segments(examples, "") for row in zip(*segment[1:3], strict=True)]
    key, name = ("g", "clip_g") if family == "sdxl" else ("t5xxl", "t5xxl")
    found = []
    for prompt, (batched, mask) in zip(prompts, rows, strict=True):
        tokens = clip.tokenize(prompt)
        ids = torch.tensor([token for chunk in tokens[key] for token, _ in chunk])
        error = (clip.encode_from_tokens(tokens)[0] - batched).abs().max().item()
        found.append([getattr(clip.tokenizer, name).tokenizer.decode(ids[mask]).strip(), error])
    return {"ui": {"found": found}}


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
