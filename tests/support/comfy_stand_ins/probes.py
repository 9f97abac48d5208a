"""Nodes that look inside a job, or make trouble in it."""

import json
import re
import time
from contextlib import ExitStack
from unittest.mock import patch

import comfy.model_management
import torch
from safetensors.torch import load_file, save_file

from .registry import node, ours


@node({"model": "MODEL"}, ("*",))
def TestRead(model):
    weights = ours("comfy_nodes.weights")
    return (weights.Weights(model, weights.family_of(model)).read("context_embedder"),)


@node({"model": "MODEL", "path": "STRING"}, ("*",))
def TestPredict(model, path):
    """The velocity as Build sees it, for a file's `noisy`, `times` and `tokens`."""
    module, given = ours("comfy_nodes.building"), load_file(path)
    denoiser = module.ComfyDenoiser(model, module.Weights(model, module.family_of(model)), None, wrapped=True)
    text = ours("adapters.encoded_prompts").EncodedPrompts.unmasked(given["tokens"], given.get("pooled"))
    denoiser.load()
    model.pre_run()  # as a sampler starts a run
    try:
        return (denoiser.predict(given["noisy"], given["times"], text),)
    finally:
        model.cleanup()


@node({"model": "MODEL"}, ("MODEL",))
def TestCompile(model):
    """As may happen in a compiled clone, a layer's hooks do not run."""
    clone, layer = model.clone(), model.model.diffusion_model.context_embedder
    clone.add_object_patch("diffusion_model.context_embedder._call_impl", layer.forward)
    return (clone,)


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
    states = ours("training.methods.gate.states")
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
