"""A `Family` describes one model architecture, such as FLUX. families/ has a file for each."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn.utils.rnn import pad_sequence

from .encoded_prompts import EncodedPrompts
from .gate_layers import FeedForward, TextBlocks, values_path
from .networks import is_a, is_modular, uncompiled
from .noising import Noising, flow

# Keyword arguments for calling a pipeline: size, steps, guidance and the like.
Sampling = Mapping[str, Any]
NO_TOKEN = -1
SIDE = 1024  # the default height and width of a pipeline that does not state them
_modular_defaults = WeakKeyDictionary[Any, Sampling]()  # which a pipeline takes milliseconds to collect


@dataclass(frozen=True)
class Licence:
    """The licence of some of a family's base models, as a model card states it."""

    bases: str  # a regular expression for the Hub ids of the models that have it
    id: str  # the card's `license`
    terms: str
    name: str | None = None  # the card's `license_name`, if `id` is "other"
    credit: str | None = None  # a line that the licence requires the card to show
    needs_copy: bool = False  # whether the licence's text must be published with an adapter
    name_start: str = ""  # what the licence requires an adapter's name to begin with


def apache(bases: str, title: str) -> Licence:
    return Licence(bases, "apache-2.0", f"{title} is under Apache-2.0, and so is this adapter.")


class Variant(NamedTuple):
    """What tells a family's base models apart, such as a distilled one from the others."""

    denoiser: Any  # on the meta device
    names: str  # the base's name, and those of the repositories that it came from, in lower case
    pipeline: Mapping[str, Any]  # its model_index.json
    marks: frozenset[str] = frozenset()  # the `Family.checkpoint_marks` that its single file has


class Family(ABC):
    """One model architecture. The defaults suit a rectified-flow transformer."""

    name: str  # as in an adapter's header
    title: str  # as in messages
    order = 100  # its place in lists
    official_base: str  # the Hub id that `release --family` trains on
    licences: tuple[Licence, ...] = ()
    untested: tuple[str, ...] = ()  # entries for a model card's list of what was not tested
    # Recipe tables that replace the default settings on the family's full-size models.
    recipe: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    # Its diffusers pipelines:
    pipelines: tuple[str, ...]  # the text-to-image classes
    loader: str  # the LoRA loader mixin that all its pipelines inherit
    denoiser = "transformer"  # the name of that component
    denoiser_class: str | None = None  # needed if another family has the same loader
    left_out: tuple[str, ...] = ()  # components that are never loaded
    # The argument that sets the negative prompt's weight. None if the pipelines take no negative prompt.
    negative_guidance: str | None = "guidance_scale"
    encodes_negative = True  # whether they encode the negative prompt themselves, when given `prompt_embeds`
    rewrites_prompts = False  # whether they can have a language model expand a prompt before it is encoded
    undecoded = "latent"  # the cheapest `output_type`

    # Its text encoders:
    causal: bool = False  # whether a token sees only those before it, as in a language model
    shares_openings: bool = False  # whether `encode` reads an opening once for all the prompts that have it
    encoder_layers = 0  # how many hidden states each input of `entry` holds, if that number is fixed
    entry_inputs = 1  # how many inputs of `entry` each token's embedding is split into
    usual_tokens = 512  # the encoded length of an ordinary prompt, with any padding
    reads_clip: str | None = None  # which of CLIP's outputs the denoiser uses, if it has T5 as well

    # Its layers. The first three are regular expressions for the paths of the denoiser's linear layers.
    text_stream: str  # those that process only the prompt's tokens
    entry: str  # those whose input is the text encoder's output
    text_keys = r".+\.add_k_proj"  # those that make the prompt's keys, one in each attention layer
    paper_layers: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")  # that `--method paper` trains
    picture_first = False  # whether the image's tokens precede the prompt's, in a layer that gets both
    sequence_first: str | None = None  # a regular expression for layers whose input is [length, n, width]

    # Where a gate goes:
    feed_forward: FeedForward | None = None  # the first one that the prompt passes through
    activation: str | None = None  # transformers' name for that one's, unless it is SwiGLU or GELU with tanh
    text_blocks: TextBlocks | None = None
    gate_encoder: str | None = None  # the text encoder that a gate goes in, if there is no `feed_forward`
    no_gate = "has no feed-forward layer for the text that a LoRA can reach"  # the reason, if it has neither

    # Its single-file checkpoints:
    checkpoint_kinds: tuple[str, ...] = ()  # as diffusers' `infer_diffusers_model_type` names them
    checkpoint_parts: ClassVar[dict[str, str]] = {}  # the key prefix of each other component in such a file
    checkpoint_marks: tuple[str, ...] = ()  # keys whose presence says how the model must be sampled

    # In ComfyUI:
    comfy_model: str | None = None  # the model's class, if ComfyUI supports the family
    comfy_config: str | None = None  # its configuration's class, if other models share `comfy_model`
    comfy_text: tuple[tuple[str, ...], ...] = ()  # the text encoders behind each segment of the prompt
    comfy_padding: int | None = None  # the length that ComfyUI pads a prompt to, if diffusers can do the same
    comfy_left_padding = 0  # the length that ComfyUI pads an encoded prompt to, with leading zeros
    comfy_guidance = 3.5  # the default guidance for a guidance-distilled denoiser
    comfy_skipped = 0  # the number of chat-template tokens that ComfyUI encodes and then drops
    comfy_prefix = ""  # a system prompt that a workflow, and not its CLIP, puts before the prompt
    comfy_names: ClassVar[dict[str, str]] = {}  # substitutions that turn a module's path into ComfyUI's
    comfy_own_keys = False  # whether its LoRA loader does not know diffusers' names: see comfy_keys.py

    @abstractmethod
    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        """Encode `prompts` exactly as the stock pipeline does."""

    @abstractmethod
    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        """Return the token ids [n, length] behind `encode`'s output, as one tensor for each segment.

        A segment is the part that one tokenizer makes: SD3 has CLIP's and then T5's. Left padding has the id
        NO_TOKEN.
        """

    def encode_drafts(
        self, pipe: Any, sampling: Sampling, prompts: list[str], exact_until: Sequence[int]
    ) -> EncodedPrompts:
        """Like `encode`, but exact only up to each prompt's character `exact_until`, and for one token more.

        A family that shares openings copies the rest from an earlier prompt that ends alike.
        """
        return self.encode(pipe, sampling, prompts)

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        """Encode the negative prompt, or return None if the pipeline would use none."""
        negative = sampling.get("negative_prompt")
        if negative is None and self.negative_guidance == "true_cfg_scale":
            return None
        return self.encode(pipe, {**sampling, "clip_skip": None}, [negative or ""])

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        """Return the keyword arguments that pass `text` to the pipeline, with its mask if it takes one."""
        pooled = {} if text.pooled is None else {"pooled_prompt_embeds": text.pooled}
        return {"prompt_embeds": text.tokens, **pooled}

    def call_arguments(self, sampling: Sampling) -> dict[str, Any]:
        """Return the arguments with which the stock pipeline, given a prompt, samples as `generate` does."""
        return dict(sampling)

    def generate(
        self, pipe: Any, options: Sampling, text: EncodedPrompts, negative: EncodedPrompts | None
    ) -> Any:
        """Run the stock pipeline on encoded prompts, and return its images."""
        opposite = self.prompt_arguments(negative) if negative else {}
        prompts = self.prompt_arguments(text) | {f"negative_{name}": it for name, it in opposite.items()}
        return pipe(**options, **prompts).images

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        """Return the model's training noise schedule at `levels` [n], from 0 (clean) to 1 (pure noise)."""
        return flow(pipe.scheduler, levels)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Call the denoiser once. `noisy` [n, ...] and `times` [n] are as the pipeline passes them."""
        inputs = {"hidden_states": noisy, "timestep": times, "encoder_hidden_states": text.tokens}
        pooled = {} if text.pooled is None else {"pooled_projections": text.pooled}
        return pipe.transformer(**inputs, **pooled, **self.conditioning(pipe, sampling, noisy, text)).sample

    def predict_text(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Run at least the `text_blocks`, for hooks to watch. A family may have a quicker way than this."""
        return self.predict(pipe, sampling, noisy, times, text)

    def text_follows_time(self, denoiser: Any) -> bool:
        """Tell whether the `text_blocks` give another output at each sampling step."""
        return False

    def conditioning(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, text: EncodedPrompts
    ) -> dict[str, Any]:
        """Return the transformer's other arguments for `predict`, such as position ids."""
        return {}

    def denoiser_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """Return `noisy` and `times` for `predict`, from the arguments of the pipeline's own call."""
        return tuple(args[:2]) or (kwargs["hidden_states"], kwargs["timestep"])

    def prompt_part(
        self, pipe: Any, sampling: Sampling, states: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Return a view of the prompts' tokens in the output of a layer of `text_attention`."""
        # The negative prompts come first in the batch, and the prompt comes before any image tokens.
        return states[-len(text.tokens) :, : text.length]

    def find_feed_forward(self, components: Mapping[str, Any], sampling: Sampling) -> FeedForward | None:
        """Return the feed-forward layer that a gate goes in, which may depend on the components' sizes."""
        return self.feed_forward

    def keys(self, path: str) -> tuple[str, str]:
        """Return the names that an adapter file gives to a layer's down and up matrices."""
        return f"{self.denoiser}.{path}.lora_A.weight", f"{self.denoiser}.{path}.lora_B.weight"

    def checkpoint_key(self, path: str) -> str:
        """Return the key in a single-file checkpoint for the weight of a layer of `gate_encoder`."""
        raise NotImplementedError

    @property
    def modular(self) -> bool:
        """Whether diffusers has the family only as modular pipelines."""
        return self.pipelines[0].endswith("ModularPipeline")

    def denoiser_of(self, pipe: Any) -> Any:
        return getattr(pipe, self.denoiser)

    def owns(self, pipe: Any) -> bool:
        """Tell whether `pipe` is of this family, by the LoRA loader that all its pipelines share."""
        if not (is_a(pipe, self.loader) and hasattr(pipe, self.denoiser)):
            return False
        return not self.denoiser_class or is_a(uncompiled(self.denoiser_of(pipe)), self.denoiser_class)

    def text_attention(self, denoiser: Any) -> dict[str, tuple[str, str]]:
        """Map each attention layer that reads the prompt to the paths of its key and value projections."""
        keys = linear_layers(denoiser, self.text_keys)
        return {path.rpartition(".")[0]: (path, values_path(path)) for path in keys}

    def default_sampling(self, variant: Variant) -> Sampling:
        """Return the arguments to pass where the pipeline's own defaults do not suit the model."""
        return {}

    def guidance_argument(self, variant: Variant) -> str:
        """Return the pipeline's argument that --guidance stands for."""
        return "guidance_scale"

    def takes_negative(self, denoiser: Any) -> bool:
        """Tell whether this model's pipeline can be given a negative prompt."""
        return self.negative_guidance is not None

    def scheduling(self, variant: Variant) -> Mapping[str, Any]:
        """Return overrides for the scheduler's configuration."""
        return {}

    def licence(self, base: str) -> Licence | None:
        """Return the licence of the base with this Hub id, if it is known."""
        return next((each for each in self.licences if re.fullmatch(each.bases, base, re.IGNORECASE)), None)


class MMDiT(Family):
    """A family whose first blocks have separate weights for the prompt and the image, as SD3's do."""

    # Any later single-stream blocks are left out, as their weights also process the image's tokens.
    text_stream = r"context_embedder|transformer_blocks\.\d+\.(attn\.add_[kv]_proj|ff_context\..+)"
    entry = "context_embedder"
    feed_forward = FeedForward(
        "transformer_blocks.0.ff_context.net.0.proj", "transformer_blocks.0.ff_context.net.2"
    )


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
    if name in sampling:
        return sampling[name]
    if is_modular(pipe):
        if pipe not in _modular_defaults:
            _modular_defaults[pipe] = pipe.default_call_parameters
        return _modular_defaults[pipe][name]
    return inspect.signature(pipe.__call__).parameters[name].default


def max_tokens(pipe: Any, sampling: Sampling) -> int:
    return option(pipe, sampling, "max_sequence_length")


def image_size(pipe: Any, sampling: Sampling) -> tuple[int, int]:
    """Return the height and width in pixels, for a pipeline with a VAE."""
    side = pipe.default_sample_size * pipe.vae_scale_factor if hasattr(pipe, "default_sample_size") else SIDE
    return sampling.get("height") or side, sampling.get("width") or side


def patch_grid(pipe: Any, sampling: Sampling) -> tuple[int, int]:
    """Return the rows and columns of an image whose latents are packed in 2 x 2 patches."""
    height, width = image_size(pipe, sampling)
    return height // (2 * pipe.vae_scale_factor), width // (2 * pipe.vae_scale_factor)


def grid_places(*sizes: int) -> torch.Tensor:
    """Return the position ids [cells, axes] of every cell of a grid, as FLUX numbers its tokens."""
    return torch.cartesian_prod(*map(torch.arange, sizes))


def embedded_guidance(pipe: Any, sampling: Sampling, noisy: torch.Tensor) -> torch.Tensor | None:
    """Return the `guidance` input [n] of a guidance-distilled transformer, or None for any other."""
    if not pipe.transformer.config.guidance_embeds:
        return None
    return torch.full((len(noisy),), float(option(pipe, sampling, "guidance_scale")), device=noisy.device)
