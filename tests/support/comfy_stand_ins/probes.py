"""Nodes that look inside a job, or make trouble in it."""

import json
import re
import time
from contextlib import ExitStack
from unittest.mock import patch

import comfy.model_management
import torch
from comfy_execution.graph_utils import GraphBuilder
from safetensors.torch import load_file, save_file

from .registry import node, ours


@node({"model": "MODEL"}, ("*",))
def TestRead(model):
    weights = ours("comfy_nodes.weights")
    return (weights.Weights(model, weights.family_of(model)).read("context_embedder"),)


def denoiser_of(model, wrapped=False):
    weights = ours("comfy_nodes.weights")
    found = weights.Weights(model, weights.family_of(model))
    return ours("comfy_nodes.denoiser").ComfyDenoiser(model, found, None, wrapped)


@node({"model": "MODEL", "path": "STRING"}, ("*",))
def TestPredict(model, path):
    """The prediction as Build sees it, for a file's `noisy`, `times` and `tokens`."""
    denoiser, given = denoiser_of(model, wrapped=True), load_file(path, str(model.load_device))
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
    denoiser, backward, network = (
        denoiser_of(model),
        ours("comfy_nodes.backward"),
        model.model.diffusion_model,
    )
    denoiser.load()
    with torch.inference_mode(False), backward.frozen_layers(network), backward.differentiable(network):
        given = load_file(path, str(model.load_device))
        text = ours("adapters.encoded_prompts").EncodedPrompts.unmasked(
            given["tokens"].requires_grad_(), given.get("pooled")
        )
        return torch.autograd.grad(denoiser.predict(given["noisy"], given["times"], text).norm(), text.tokens)


@node({"model": "MODEL", "path": "STRING"})
def TestWeights(model, path):
    """Saves the weights as a sampler would meet them, in ComfyUI's own layout."""
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    weights = model.model.diffusion_model.state_dict(prefix="diffusion_model.")
    for key in model.patches:  # dynamic VRAM patches a large weight only while it is used
        if hasattr(model.model.get_submodule(key.rpartition(".")[0]), "_v"):
            weights[key] = model.patch_weight_to_device(key, return_weight=True)
    save_file({f"model.{key}": value.contiguous() for key, value in weights.items()}, path)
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
    """For each prompt and tokenizer: the text of the tokens that Build labels as the word."""
    labelling = ours("training.data.token_labels")
    encoder = ours("comfy_nodes.encoder").Encoder(clip, ours("adapters.families").FAMILIES[family], width)
    names, found = {"sdxl": ["clip_g"], "flux": ["t5xxl"], "sd3": ["clip_g", "t5xxl"]}[family], []
    for template in json.loads(templates):
        text = template.replace('""', f'"{word}"')
        span = text.index(word), text.index(word) + len(word)
        (labels,) = labelling.token_labels(encoder.ids, [labelling.Prompt(text, span, (), ((word, span),))])
        ids = torch.cat(encoder.ids([text]), 1)[0]
        assert len(ids) == encoder.encode([text])[0].length
        for number, name in enumerate(names):
            found.append(getattr(clip.tokenizer, name).tokenizer.decode(ids[labels == number]).strip())
    return {"ui": {"found": found}}


@node({"clip": "CLIP", "prompts": "STRING"})
def TestLayerInputs(clip, prompts):
    """How far the inputs that Build records for SDXL's gate are from those of the stock node's own call."""
    encoder = ours("comfy_nodes.encoder").Encoder(clip, ours("adapters.families").FAMILIES["sdxl"], 64)
    layer, errors = clip.cond_stage_model.clip_g.transformer.text_model.encoder.layers[-2].mlp.fc1, []
    for prompt, found in zip(
        json.loads(prompts), encoder.layer_inputs(json.loads(prompts), layer), strict=True
    ):
        wanted = []
        with layer.register_forward_pre_hook(lambda _, given, wanted=wanted: wanted.append(given[0].cpu())):
            clip.encode(prompt)
        errors.append(found.tokens[0].cpu().dist(wanted[0].flatten(0, 1)).item() / wanted[0].norm().item())
    return {"ui": {"found": errors}}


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
        tokens, pooled = clip.encode_from_tokens(
            clip.tokenize(family.comfy_prefix + prompt), return_pooled=True
        )
        errors.append((found.tokens[:, -tokens.shape[1] :].dist(tokens) / tokens.norm()).item())
        errors += [] if pooled is None else [(found.pooled.dist(pooled) / pooled.norm()).item()]
    return {"ui": {"found": [{"calls": len(calls), "error": max(errors), "precision": encoder.precision}]}}


@node({"clip": "CLIP", "family": "STRING", "width": "INT"})
def TestLabels(clip, family, width):
    """What the gate takes for a word's tokens, and whether another word first changes the state there."""
    labelling = ours("training.data.token_labels")
    encoder = ours("comfy_nodes.encoder").Encoder(clip, ours("adapters.families").FAMILIES[family], width)
    text = 'A (tall) mug, "my Gorram"'
    (labels,) = labelling.token_labels(
        encoder.ids, [labelling.Prompt(text, (15, 24), (), (("gorram", (18, 24)),))]
    )
    one, other = (each.tokens[0] for each in encoder.encode([text, text.replace("Gorram", "Ham")]))
    tokenizer = getattr(clip.tokenizer, clip.tokenizer.clip).tokenizer
    found = {
        "word": tokenizer.decode(encoder.ids([text])[0][0][labels >= 0].tolist()).strip(),
        "lengths": [len(labels), len(one)],
        "first": int((labels >= 0).nonzero()[0]),
        "moved": next(
            at
            for at, pair in enumerate(zip(one, other, strict=False))
            if not torch.allclose(*pair, atol=1e-4)
        ),
    }
    return {"ui": {"found": [found]}}


@node({"clip": "CLIP", "conditioning": "CONDITIONING", "family": "STRING", "text": "STRING"})
def TestSameEncoding(clip, conditioning, family, text):
    """How far Build's encoding of the text is from a stock node's."""
    wanted, family = conditioning[0][0].cpu(), ours("adapters.families").FAMILIES[family]
    (found,) = ours("comfy_nodes.encoder").Encoder(clip, family, wanted.shape[-1]).encode([text])
    return {"ui": {"found": [(found.tokens.dist(wanted) / wanted.norm()).item()]}}


@node({"path": "STRING"}, ("CONDITIONING",))
def TestConditioning(path):
    return ([[load_file(path)["tokens"], {}]],)


@node({"latent": "LATENT"}, ("*",))
def TestSamples(latent):
    return (latent["samples"],)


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
    """Starts a run as a sampler does, and draws nothing."""
    model.pre_run()
    model.cleanup()
    return (len(conditioning),)


@node({"model": "MODEL", "clip": "CLIP", "adapter": "STRING"}, ("MODEL",))
def TestExpand(model, clip, adapter):
    """Makes an Apply node while the job runs, as a loop does, and drops its CLIP."""
    graph, widgets = GraphBuilder(), {"hub_id": "", "strength": 1.0, "when": "always", "classifier": False}
    applied = graph.node("GlyphsafeApply", model=model, clip=clip, adapter=adapter, **widgets)
    return {"result": (applied.out(0),), "expand": graph.finalize()}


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
