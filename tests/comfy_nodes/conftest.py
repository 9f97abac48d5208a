from functools import cache

import pytest
import torch
from comfy_steps import altered
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

from glyphsafe.adapters.adapter_file import FILE_NAME
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.family import linear_layers


@pytest.fixture(scope="session")
def denoiser(base, tmp_path_factory):
    """The file of a tiny denoiser with diffusers' keys, with any adapter fused in by diffusers."""

    def save(name, adapter=None, strength=1.0):
        pipe = DiffusionPipeline.from_pretrained(base(name))
        if adapter:
            pipe.load_lora_weights(adapter)
            pipe.fuse_lora(lora_scale=strength)
            pipe.unload_lora_weights()
        path = tmp_path_factory.mktemp("denoiser") / "weights.safetensors"
        save_file((getattr(pipe, "transformer", None) or pipe.unet).state_dict(), path)
        return str(path)

    return cache(save)


@pytest.fixture(scope="session")
def everywhere(base, adapter, tmp_path_factory):
    """The file of a random adapter on every layer that any method may edit, with mixed ranks."""

    def write(name):
        found, generator = find_base(base(name)), torch.Generator().manual_seed(0)
        family, layers = found.family, {}
        attention = family.text_attention(found.denoiser)
        paths = [f"{layer}.{part}" for layer in attention for part in family.paper_layers]
        paths += linear_layers(found.denoiser, family.text_stream)
        paths += family.feed_forward.paths if family.feed_forward else []
        if family.text_blocks and family.text_blocks.norms:
            paths += [path for path, _ in family.text_blocks.norms.writers]
        for at, path in enumerate(paths):
            (outputs, inputs), rank = found.denoiser.get_submodule(path).weight.shape, 1 + at % 3
            shapes = (rank, inputs), (outputs, rank)
            layers[path] = tuple(0.1 * torch.randn(shape, generator=generator) for shape in shapes)
        return altered(adapter(name), tmp_path_factory.mktemp("everywhere") / FILE_NAME, lambda _: layers)

    return cache(write)


@pytest.fixture
def weights(comfyui):
    """Passes a model through each (node, inputs), and returns (its weights, the last node's text)."""

    def through(path, *steps, precision="float32", file=None):
        graph, file = comfyui.graph(), file or comfyui.scratch()
        model = graph.add("TestModel", path=path, precision=precision)
        for kind, inputs in steps:
            model = graph.add(kind, model=model, **inputs)
        graph.add("TestWeights", model=model, path=str(file))
        shown = graph.run()
        return load_file(file), shown.get(model, {}).get("text", [""])[0]

    return through
