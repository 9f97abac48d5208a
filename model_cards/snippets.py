"""Write the code that a card shows. Names from a header go in only by repr, so they cannot inject code."""

import json
from typing import NamedTuple

from ..adapters.adapter_file import FILE_NAME, Adapter
from ..adapters.baking.record import BakeRecord
from ..adapters.bases.base import MINIATURES
from ..adapters.family import Family
from .evidence import Evidence

PROMPT = 'A sign that says "water"'  # both miniatures can spell it


class _Place(NamedTuple):
    """Where a model is, and how to load it."""

    base: str
    is_file: bool
    config: str | None  # what completed a single file, if the header says
    revision: str | None = None
    halved: bool = False  # whether to load it in bfloat16
    baked_repo: bool = False  # whether it is a baked model on the Hub

    @property
    def options(self) -> str:
        return f", revision={self.revision!r}" * bool(self.revision) + ", dtype=torch.bfloat16" * self.halved


def diffusers_snippet(evidence: Evidence, repo: str | None, stock: bool) -> str:
    """Return Python that uses the adapter, from `repo` or else from the folder `adapter`."""
    given = {name: value for name, value in (evidence.report.sampling or {}).items() if _is_plain(value)}
    family, setting, ending = evidence.adapter.family, [], ").images[0]"
    if family.modular:  # whose guidance is no argument of the call
        scale, ending = given.pop("guidance_scale", None), ', output="images")[0]'
        setting = [f"pipe.update_components(guider=pipe.guider.new(guidance_scale={scale!r}))"] * bool(scale)
    given = family.call_arguments(given)
    call = [f"{name}={value!r}" for name, value in {"prompt": PROMPT, **given}.items() if name.isidentifier()]
    adapter, source = evidence.adapter, repo or ("baked" if evidence.baked else "adapter")
    shipped = evidence.is_shipped and not repo
    if isinstance(adapter, BakeRecord):
        settings = adapter.header.settings
        halved = settings.precision == "bfloat16" and adapter.precisions.get("bfloat16", False)
        base, is_file = adapter.file or source, bool(adapter.file)
        loading = _lines(family, _Place(base, is_file, adapter.config, halved=halved, baked_repo=bool(repo)))
        guards = ['protection = glyphsafe.protect(pipe, None, prompt_guard="swap", image_guard="fill")']
        applying = [] if stock else guards
    elif stock:
        loading, folder = loading_lines(adapter), "." if shipped else source
        applying = [f"pipe.load_lora_weights({folder!r}, weight_name={FILE_NAME!r})"]
    else:
        loading, name = loading_lines(adapter), adapter.header.base if shipped else source
        applying = [f"protection = glyphsafe.protect(pipe, {name!r})"]
    return "\n".join(
        [
            *["import glyphsafe"] * any("glyphsafe." in line for line in (*loading, *applying)),
            "import torch",
            *loading,
            'pipe.to("cuda" if torch.cuda.is_available() else "cpu")',
            *setting,
            *applying,
            f"image = pipe({', '.join(call)}{ending}",
        ]
    )


def loading_lines(adapter: Adapter) -> list[str]:
    """Return the lines that load the adapter's base as `pipe`."""
    header, family = adapter.header, adapter.family
    if header.base in MINIATURES:
        return ["", f"pipe, _ = glyphsafe.load_miniature({header.base!r})"]
    is_file = header.base.endswith(".safetensors") and not header.on_hub
    revision, halved = header.revision if header.on_hub else None, header.settings.precision == "bfloat16"
    return _lines(family, _Place(header.base, is_file, header.settings.config, revision, halved))


def _lines(family: Family, place: _Place) -> list[str]:
    # DiffusionPipeline reads the class from the base.
    pipeline = family.pipelines[0] if len(family.pipelines) == 1 else "DiffusionPipeline"
    if family.modular:
        return _modular_lines(family, place)
    base, whole = place.base, place.options + "".join(f", {name}=None" for name in family.left_out)
    if not place.is_file:
        return [
            f"from diffusers import {pipeline}",
            "",
            f"pipe = {pipeline}.from_pretrained({base!r}{whole})",
        ]
    if family.checkpoint_parts:  # the file may hold a fine-tuned encoder too
        loading = f"pipe = {pipeline}.from_single_file({base!r}, config=config{whole})"
        return [f"from diffusers import {pipeline}", "", _config_line(family, place), loading]
    part = family.denoiser
    return [
        f"from diffusers import {pipeline}, {family.denoiser_class}",
        "",
        _config_line(family, place),
        f"{part} = {_denoiser_from_file(family, place)}",
        f"pipe = {pipeline}.from_pretrained(config, {part}={part}{whole})",
    ]


def _modular_lines(family: Family, place: _Place) -> list[str]:
    imports, first = ["from diffusers import ModularPipeline"], list[str]()
    source, components, loading = repr(place.base), [], ["dtype=torch.bfloat16"] * place.halved
    if place.is_file:
        imports = [f"from diffusers import {family.denoiser_class}, ModularPipeline"]
        source, first = "config", [_config_line(family, place)]
        components = [f"pipe.update_components({family.denoiser}={_denoiser_from_file(family, place)})"]
    elif place.baked_repo:  # its index names no repository, so it loads only from a folder
        imports.append("from huggingface_hub import snapshot_download")
        source, first = "folder", [f"folder = snapshot_download({place.base!r})"]
    elif place.revision:
        # diffusers does not pass the revision on to the components. It suits only those in this repository.
        source, first = "repo, revision=revision", [f"repo, revision = {place.base!r}, {place.revision!r}"]
        components = [
            "specs = map(pipe.get_component_spec, pipe.pretrained_component_names)",
            "revisions = {it.name: revision for it in specs if it.pretrained_model_name_or_path == repo}",
        ]
        loading.append("revision=revisions")
    return [
        *imports,
        "",
        *first,
        f"pipe = ModularPipeline.from_pretrained({source})",
        "blocks = pipe.blocks",
        *(f"blocks.sub_blocks.pop({name!r})  # as when it was measured" for name in family.left_out[:1]),
        f"pipe = type(pipe)(blocks, {source})",
        *components,
        f"pipe.load_components({', '.join(loading)})",
    ]


def _config_line(family: Family, place: _Place) -> str:
    guess = "  # a guess: name the repository of the model that the file derives from"
    return f"config = {place.config!r}" if place.config else f"config = {family.official_base!r}{guess}"


def _denoiser_from_file(family: Family, place: _Place) -> str:
    arguments = f"{place.base!r}, config=config, subfolder={family.denoiser!r}{place.options}"
    return f"{family.denoiser_class}.from_single_file({arguments})"


def _is_plain(value: object) -> bool:
    """Tell whether it is numbers, or the blank negative prompt that turns some pipelines' guidance on."""
    parts = value if isinstance(value, list | tuple) else [value]
    return value == " " or all(isinstance(part, int | float) for part in parts)


def comfy_snippet(repo: str | None, with_clip: bool) -> str:
    """Return the Apply node as JSON, for a workflow in the API format whose node 1 loads the model."""
    source = {"adapter": "none" if repo else FILE_NAME, "hub_id": repo or ""}
    links = {"model": ["1", 0], **({"clip": ["1", 1]} if with_clip else {})}
    inputs = {**links, **source, "strength": 1.0, "when": "always", "classifier": True}
    return json.dumps({"class_type": "GlyphsafeApply", "inputs": inputs})
