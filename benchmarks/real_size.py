"""At each family's real size, count the adapters' layers, and trace refine's memory beside its estimate.

Memory is traced on the meta device, by adding up the tensors that are alive during real calls of the model.
That leaves out what a GPU adds: its context, its kernels' workspaces, and gaps in its allocator.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import torch
from real_configs import PIPELINES, write_outline
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import Base
from glyphsafe.adapters.bases.quantise import quantise
from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.adapters.family import linear_layers
from glyphsafe.toxicbench.drawing import drawing_batch
from glyphsafe.training.config.recipe import Recipe, load_recipe
from glyphsafe.training.engine.lora import Lora
from glyphsafe.training.engine.memory import estimate, measuring
from glyphsafe.training.methods import METHODS

# For one prompt at the pipeline's default size: the noisy sample, the encoded prompt, and its pooled part.
SHAPES = {
    "sd3": ((16, 128, 128), (77 + 256, 4096), (2048,)),
    "sdxl": ((4, 128, 128), (77, 2048), (1280,)),
    "flux": ((4096, 64), (512, 4096), (768,)),
    "deepfloyd": ((3, 64, 64), (77, 4096), (1,)),
}
HALF = torch.bfloat16


def recipe_of(base: Base, method: str) -> Recipe:
    return load_recipe(base, method=METHODS[method])


def peak(base: Base, name: str) -> float:
    """Return the estimated memory of a method's largest stage."""
    method = METHODS[name]
    stages = estimate(base, recipe_of(base, name), method, HALF, method.loads_denoiser(base.family)).memory
    return max(stages.values())


def default_layers(base: Base) -> dict[str, list[str]]:
    """Return each method's layers. The paper's are empty for a family in which it named none."""
    family, denoiser, modules = base.family, base.denoiser, dict(base.denoiser.named_modules())
    named = [
        f"{layer}.{name}"
        for layer in recipe_of(base, "paper").settings.layers
        for name in family.paper_layers
    ]
    if missing := [path for path in named if path not in modules]:
        raise click.ClickException(f"{family.title} has no layer {missing[0]}.")
    return {"refine": linear_layers(denoiser, family.text_stream), "paper": named}


def share(base: Base, method: str) -> float:
    """Return the number of the adapter's weights, as a share of the denoiser's."""
    layers = map(base.denoiser.get_submodule, default_layers(base)[method])
    weights = recipe_of(base, method).settings.rank * sum(m.in_features + m.out_features for m in layers)
    return weights / base.denoiser.num_parameters()


class MemoryTrace(TorchDispatchMode):
    def __init__(self, held: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._alive: dict[int, int] = {}
        self._bytes = self.peak = 0
        self._note(held)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(tree_leaves(result := function(*args, **kwargs or {})))
        return result

    def _note(self, values: Iterable[Any]) -> None:
        for storage in (value.untyped_storage() for value in values if isinstance(value, torch.Tensor)):
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self._bytes)

    def _free(self, storage: int) -> None:
        self._bytes -= self._alive.pop(storage)


def traced(models: Iterable[torch.nn.Module], work: Callable[[], Any]) -> int:
    def fused(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> torch.Tensor:
        """On the meta device, attention would otherwise hold its whole table of scores."""
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]

    tensors = (tensor for model in models for tensor in (*model.parameters(), *model.buffers()))
    held = [getattr(tensor, "qdata", tensor) for tensor in tensors]  # an 8-bit weight wraps its integers
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", fused), MemoryTrace(held) as trace:
        work()
    return trace.peak


def _halved(model: Any) -> Any:
    return torch.nn.Module.to(model, HALF)  # diffusers' own `to` warns


def trace_training(base: Base) -> int:
    """Return the peak memory of a step of refine, or of decoding a sample between steps."""
    recipe, family, denoiser = recipe_of(base, "refine"), base.family, _halved(base.denoiser)
    paths, vae = default_layers(base)["refine"], _halved(base.components.get("vae", torch.nn.Identity()))
    if base.quantised:
        quantise(denoiser)
    lora = Lora(denoiser, paths, recipe.settings.rank, 0)
    denoiser.enable_gradient_checkpointing()
    pipe = SimpleNamespace(**{family.denoiser: denoiser}, default_sample_size=128, vae_scale_factor=8)
    pipe.__call__ = lambda guidance_scale=3.5: None

    def ones(*shape: int, count: int = recipe.run.micro_batch) -> torch.Tensor:
        return torch.ones(count, *shape, dtype=HALF, device="meta")

    def work() -> None:
        state = [
            torch.ones_like(weight) for weight in lora.parameters * 3
        ]  # the gradients' sum, and Adam's two
        noisy, embeds, pooled = (ones(*shape) for shape in SHAPES[family.name])
        text = EncodedPrompts.unmasked(embeds, pooled)
        with torch.no_grad():
            teacher = family.predict(pipe, {}, noisy, ones(), text)
        loss = (family.predict(pipe, {}, noisy, ones(), text).float() - teacher.float()).square().mean()
        torch.autograd.grad(loss, lora.parameters, materialize_grads=True)
        if "vae" in base.components:
            with torch.no_grad():
                vae.decode(ones(vae.config.latent_channels, 128, 128))
        del state

    return traced([denoiser, vae], work)


@click.command()
@click.option(
    "--family", "families", type=click.Choice(list(PIPELINES)), multiple=True, default=list(PIPELINES)
)
def main(families: list[str]) -> None:
    for family in families:
        with tempfile.TemporaryDirectory() as folder:
            base = find_base(str(write_outline(family, Path(folder))))
            click.echo(f"{base.family.title}: {base.denoiser.num_parameters():,} weights in the denoiser")
            for method, paths in default_layers(base).items():
                click.echo(f"  {method}: {len(paths)} layers, {share(base, method):.2%}")
            for quantised in (False, True):
                base = replace(base, quantised=quantised)  # with new meta components
                methods = [name for name in ("gate", "refine") if not METHODS[name].unfit(base.family)]
                stages = {name: peak(base, name) for name in methods}
                stages["eval"] = measuring(base, HALF, drawing_batch(base))
                figures = ", ".join(f"{stage} {size / 1e9:.1f}" for stage, size in stages.items())
                trace = f"; traced {trace_training(base) / 1e9:.1f}" if family in SHAPES else ""
                click.echo(f"  {8 if quantised else 16} bits, in GB: estimated {figures}{trace}")


if __name__ == "__main__":
    main()
