from functools import cache

import pytest
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file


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
