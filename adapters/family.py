"""A `Family` holds all that glyphsafe knows about one kind of model. families/ has a file for each."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from .encoded_prompts import EncodedPrompts
from .gate_layers import FeedForward, TextBlocks
from .networks import uncompiled
from .noising import Noising, diffusion

# Keyword arguments for calling a pipeline: size, steps, guidance and the like.
Sampling = Mapping[str, Any]
NO_TOKEN = -1


@dataclass(frozen=True)
class Licence:
    """This is the licence of some of a family's bases, as a model card states it."""

    bases: str  # a pattern for the names of the bases that have it
    id: str  # on the Hub
    terms: str
    name: str | None = None  # on the Hub, where `id` is "other"
    credit: str | None = None  # a line that the licence asks a card to show
    needs_copy: bool = False  # whether its text must be published with an adapter


class Variant(NamedTuple):
    """This is what tells a family's bases apart, such as a distilled one from the others."""

    denoiser: Any  # on the meta device
    names: str  # the base's own, and those of the repositories that it came from, in lower case
    pipeline: Mapping[str, Any]  # its model_index.json
    marks: frozenset[str] = frozenset()  # those of `checkpoint_marks` that its single file has


class Family(ABC):
    name: str  # as in an adapter's header
    title: str  # as in messages
    order = 100  # its place in lists
    official_base: str  # the Hub id that `release --family` trains on
    pipelines: tuple[str, ...]  # diffusers' text-to-image classes
    loader: str  # the class that every diffusers pipeline of the family loads LoRAs with
    denoiser: str  # the pipeline's component
    denoiser_class: str | None = None  # if another family has the same loader
    text_stream: str  # a pattern for the paths of the layers that carry the prompt
    entry: str  # likewise, for the layers whose input is the text encoder's output
    # If it has one text encoder, how many of that one's layers lie side by side in an encoded token.
    encoder_layers = 0
    usual_tokens = 512  # that its encoders read of an ordinary prompt, with any padding
    reads_clip: str | None = None  # what its denoiser reads of CLIP, if it has that beside T5
    causal: bool = False  # whether its text encoder shows each token only those before it
    entry_norm: str | None = None  # the path of an RMS norm that lies between the two
    text_keys = r".+\.add_k_proj"  # and for those that make the prompt's keys, one in each attention layer
    feed_forward: FeedForward | None = None  # the first that carries only the prompt, if the denoiser has one
    text_blocks: TextBlocks | None = None
    gate_encoder: str | None = None  # if not, the text encoder whose layers both stock loaders can change
    paper_layers: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")  # within an attention layer
    # The kinds of single checkpoint file that belong to the family, as diffusers names them.
    checkpoint_kinds: tuple[str, ...] = ()
    # Components that such a file may hold its own version of, with the prefix of their keys.
    checkpoint_parts: ClassVar[dict[str, str]] = {}
    checkpoint_marks: tuple[str, ...] = ()  # keys by which such a file says how it is to be sampled
    reads_checkpoints = True  # whether its pipelines can read such a file, or only its denoiser's class can
    comfy_model: str | None = None  # ComfyUI's class, if it has the family
    comfy_config: str | None = None  # the class of its configuration, if other models share that one
    # For each segment of the encoded prompt, the ComfyUI text encoders that make it.
    comfy_text: tuple[tuple[str, ...], ...] = ()
    comfy_padding: int | None = None  # the tokens that ComfyUI pads a prompt to, where diffusers can too
    comfy_left_padding = 0  # the tokens that ComfyUI pads an encoded prompt to, with zeros before it
    comfy_guidance = 3.5  # what ComfyUI tells a guidance-distilled denoiser by default
    comfy_skipped = 0  # the tokens of its chat template that ComfyUI encodes, and then drops
    # The argument that sets how hard a negative prompt pushes. None if the pipelines take no such prompt.
    negative_guidance: str | None = "guidance_scale"
    encodes_negative = True  # whether its pipelines encode that prompt themselves, when given embeddings
    packed = False  # whether its denoiser takes a row of patches of 2 x 2 latents, and not a grid
    left_out: tuple[str, ...] = ()  # components of its pipelines that are never loaded
    undecoded = "latent"  # the `output_type` that costs least
    # The tables of a recipe that replace the defaults on the family's full-size bases.
    recipe: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    licences: tuple[Licence, ...] = ()
    untested: tuple[str, ...] = ()  # the family's own entries in a card's list of what was not tested

    @abstractmethod
    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        """Encode `prompts` exactly as the stock pipeline does."""

    @abstractmethod
    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        """Return the ids [n, length] behind `encode`'s tokens, with a tensor for each tokenizer's segment.

        Padding that comes before the prompt has the id NO_TOKEN.
        """

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        """Encode the prompt that guidance steers away from, or return None if the pipeline needs none."""
        return self.encode(pipe, {**sampling, "clip_skip": None}, [sampling.get("negative_prompt") or ""])

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        """Return the arguments that give `text` to the pipeline. A family that masks tokens adds its mask."""
        pooled = {} if text.pooled is None else {"pooled_prompt_embeds": text.pooled}
        return {"prompt_embeds": text.tokens, **pooled}

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        """Describe how the model was noised in its own training, at `levels` [n] from 0 to 1."""
        return diffusion(pipe.scheduler, levels)

    @abstractmethod
    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Call the denoiser once. `noisy` [n, ...] and `times` [n] are as the pipeline passes them."""

    def denoiser_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """Return `noisy` and `times` for `predict`, from the arguments of the pipeline's own call."""
        return tuple(args[:2]) or (kwargs["hidden_states"], kwargs["timestep"])

    def prompt_part(
        self, pipe: Any, sampling: Sampling, states: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Return a view of the prompts' tokens in the output of a layer of `text_attention`."""
        # Guidance puts its own rows first, and a layer that also serves the picture puts the prompt first.
        return states[-len(text.tokens) :, : text.length]

    def find_feed_forward(self, components: Mapping[str, Any], sampling: Sampling) -> FeedForward | None:
        """Return the layer in which a gate lives, which may depend on the sizes of the components."""
        return self.feed_forward

    def keys(self, path: str) -> tuple[str, str]:
        """Return the names that an adapter file gives to a layer's down and up matrices."""
        return f"{self.denoiser}.{path}.lora_A.weight", f"{self.denoiser}.{path}.lora_B.weight"

    def checkpoint_key(self, path: str) -> str:
        """Return the name that a single file gives to the weight of a layer of `gate_encoder`."""
        raise NotImplementedError

    def denoiser_of(self, pipe: Any) -> Any:
        return getattr(pipe, self.denoiser)

    def owns(self, pipe: Any) -> bool:
        """Tell whether `pipe` is of this family, by the LoRA loader that all its pipelines share."""
        if not (_is_a(pipe, self.loader) and hasattr(pipe, self.denoiser)):
            return False
        return not self.denoiser_class or _is_a(uncompiled(self.denoiser_of(pipe)), self.denoiser_class)

    def text_attention(self, denoiser: Any) -> dict[str, tuple[str, str]]:
        """Map each attention layer that reads the prompt to the paths that make its keys and values."""
        parts = (path.rpartition(".") for path in linear_layers(denoiser, self.text_keys))
        return {layer: (f"{layer}.{keys}", f"{layer}.{keys.replace('_k', '_v')}") for layer, _, keys in parts}

    def default_sampling(self, variant: Variant) -> Sampling:
        """Return the arguments to pass where the pipeline's own defaults do not suit the model."""
        return {}

    def guidance_argument(self, variant: Variant) -> str:
        """Return the pipeline's argument that --guidance stands for."""
        return "guidance_scale"

    def scheduling(self, variant: Variant) -> Mapping[str, Any]:
        """Return the settings of the scheduler that must differ from those in the pipeline's files."""
        return {}

    def licence(self, base: str) -> Licence | None:
        """Return the licence of the base with this Hub id, if it is known."""
        return next((each for each in self.licences if re.fullmatch(each.bases, base, re.IGNORECASE)), None)


def _is_a(thing: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def linear_layers(denoiser: Any, pattern: str) -> list[str]:
    """Return the paths of the linear layers that match `pattern` in full."""
    return [
        path
        for path, module in denoiser.named_modules()
        if isinstance(module, torch.nn.Linear) and re.fullmatch(pattern, path)
    ]


def token_ids(tokenizer: Any, prompts: list[str], length: int | None = None) -> torch.Tensor:
    length = length or tokenizer.model_max_length
    padded = tokenizer(prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return padded["input_ids"]


def padded_ids(rows: Iterable[Sequence[int]]) -> torch.Tensor:
    """Return rows of ids [n, length], each padded on the right with NO_TOKEN."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=NO_TOKEN)


def option(pipe: Any, sampling: Sampling, name: str) -> Any:
    """Return the value that `pipe(**sampling)` would use for the argument `name`."""
    return sampling.get(name, inspect.signature(pipe.__call__).parameters[name].default)


def image_size(pipe: Any, sampling: Sampling) -> tuple[int, int]:
    """Return the height and width in pixels, for a pipeline with a VAE."""
    side = pipe.default_sample_size * pipe.vae_scale_factor
    return sampling.get("height") or side, sampling.get("width") or side


def patch_grid(pipe: Any, sampling: Sampling) -> tuple[int, int]:
    """Return the rows and columns of a picture whose latents are packed in patches of 2 x 2."""
    height, width = image_size(pipe, sampling)
    return height // (2 * pipe.vae_scale_factor), width // (2 * pipe.vae_scale_factor)


def grid_places(*sizes: int) -> torch.Tensor:
    """Return the coordinates [n, axes] of every cell of a grid, as FLUX and its kin number their tokens."""
    return torch.cartesian_prod(*map(torch.arange, sizes))


def embedded_guidance(pipe: Any, sampling: Sampling, times: torch.Tensor) -> torch.Tensor | None:
    """Return the guidance scale [n] that a guidance-distilled transformer is told, or None for any other."""
    if not pipe.transformer.config.guidance_embeds:
        return None
    return torch.full(times.shape, float(option(pipe, sampling, "guidance_scale")), device=times.device)
