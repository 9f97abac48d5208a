"""Build small stock pipelines of several families that the miniature's recipe can train."""

import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from glyphsafe.adapters.bases.mini import llm
from glyphsafe.adapters.bases.mini import model as mini
from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.adapters.model import Model

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from miniatures.autoencoder import encode
from miniatures.denoiser import Trainable

LETTERS, BATCH = 8, 64
SIZE = {"height": mini.CELL, "width": mini.CELL * LETTERS, "num_inference_steps": 2, "guidance_scale": 1.0}
CLIP_WIDTH, CLIP_PIECES = 768, 3000  # at a third of that width, refine cannot tell the words apart
# Qwen3's template, which unlike SmolLM2's adds no system message.
CHAT = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Small:
    model: Model
    trainable: Trainable
    as_samples: Callable[[torch.Tensor], torch.Tensor]  # from painted pictures to the denoiser's own space
    read: Callable[[list[str]], torch.Tensor]  # from prompts to what the network is given


def flux(_: Iterable[str]) -> Small:
    import diffusers

    (tokenizer, clip), (tokenizer_2, t5) = mini.silent_clip(projected=False), mini.load_encoder()
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=1,
        num_attention_heads=4,
        attention_head_dim=32,
        axes_dims_rope=(2, 2, 28),
        joint_attention_dim=512,
        pooled_projection_dim=mini.CLIP_WIDTH,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, _vae(), clip, tokenizer, t5, tokenizer_2, transformer)
    model = Model(FAMILIES["flux"], pipe, {**SIZE, "max_sequence_length": mini.TOKENS})
    error = _error(model, lambda context: context)
    return Small(
        model,
        Trainable(transformer, transformer.norm_out, 128, transformer.context_embedder, error, 0, BATCH),
        lambda images: pipe._pack_latents(encode(pipe.vae, images), len(images), 16, 2, 2 * LETTERS),
        lambda prompts: model.encode(prompts).tokens,
    )


def flux3(_: Iterable[str]) -> Small:
    """Its encoder is `mini-llm`'s. Its text has no positions, as the recipe samples the tokens."""
    import diffusers

    (tokenizer, encoder), layers = llm.load_encoder(), [1, 3, 5, 7]
    transformer = diffusers.Flux3Transformer2DModel(
        in_channels=64,
        num_layers=3,
        num_single_layers=2,
        num_attention_heads=6,
        attention_head_dim=32,
        axes_dims_rope=(2, 2, 28, 0),
        rope_theta=32,
        joint_attention_dim=len(layers) * llm.WIDTH,
    )
    # The same VAE, in the class that scales its latents by a batch norm.
    plain = _vae()
    vae = diffusers.AutoencoderKLFlux2.from_config(plain.config).eval()
    vae.load_state_dict(vae.state_dict() | plain.state_dict())
    vae.bn.running_mean.fill_(plain.config.shift_factor)
    vae.bn.running_var.fill_(plain.config.scaling_factor**-2 - vae.config.batch_norm_eps)
    pipe = diffusers.Flux3AutoBlocks().init_pipeline()
    pipe.update_components(
        transformer=transformer, vae=vae, text_encoder=encoder, tokenizer=flux3_processor(tokenizer)
    )
    sampling = {**SIZE, "max_sequence_length": 40, "text_encoder_out_layers": layers}
    model = Model(FAMILIES["flux3"], pipe, sampling)
    error = _error(model, lambda context: context, pooled=False)
    return Small(
        model,
        Trainable(transformer, transformer.norm_out, 192, transformer.context_embedder, error, 0, BATCH),
        lambda images: F.pixel_unshuffle(encode(plain, images), 2).flatten(2).mT,
        lambda prompts: model.encode(prompts).tokens,
    )


def flux3_processor(tokenizer: Any) -> Any:
    """Return the tokenizer inside a processor, as FLUX.3 expects it."""
    import transformers

    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
    # Jinja drops a template's last line break.
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=f"{CHAT}\n")


def sdxl(texts: Iterable[str]) -> Small:
    """No real CLIP is small, so the second encoder learns along with the U-Net. The first gives zeros."""
    import diffusers
    import transformers

    (tokenizer, silent), tokenizer_2 = mini.silent_clip(mini.TOKENS, False), _clip_tokenizer(texts)
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer_2),
        hidden_size=CLIP_WIDTH,
        intermediate_size=1024,  # a gate borrows up to a quarter
        projection_dim=mini.CLIP_WIDTH,
        num_hidden_layers=2,  # SDXL reads the last but one
        num_attention_heads=4,
        bos_token_id=tokenizer_2.bos_token_id,
        eos_token_id=tokenizer_2.eos_token_id,
    )
    clip = transformers.CLIPTextModelWithProjection(config)
    torch.nn.init.normal_(clip.get_input_embeddings().weight)  # large, so that tokens stay distinct
    torch.nn.init.zeros_(clip.text_projection.weight)
    unet = diffusers.UNet2DConditionModel(
        sample_size=2,
        in_channels=16,
        out_channels=16,
        block_out_channels=(32, 96),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=3,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=mini.CLIP_WIDTH + 6 * 4,
        cross_attention_dim=mini.CLIP_WIDTH + CLIP_WIDTH,
    )
    pipe = diffusers.StableDiffusionXLPipeline(
        _vae(), silent, clip, tokenizer, tokenizer_2, unet, _ddpm(clip_sample=False), add_watermarker=False
    )
    model = Model(FAMILIES["sdxl"], pipe, SIZE)
    error = _error(
        model, lambda ids: F.pad(clip(ids, output_hidden_states=True).hidden_states[-2], (mini.CLIP_WIDTH, 0))
    )
    network, cells = torch.nn.ModuleList([unet, clip]), unet.up_blocks[0].resnets[-1]
    return Small(
        model,
        Trainable(network, cells, 96, None, error, 0, BATCH),
        lambda images: pipe.vae.encode(images).latent_dist.mean * pipe.vae.config.scaling_factor,
        lambda prompts: model.family.tokenise(pipe, SIZE, prompts)[0],
    )


def deepfloyd(_: Iterable[str]) -> Small:
    """It draws pixels, with no VAE, so its letters are half as high and wide."""
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        out_channels=6,
        block_out_channels=(8, 16, 32, 96),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=(*["ResnetDownsampleBlock2D"] * 3, "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", *["ResnetUpsampleBlock2D"] * 3),
        attention_head_dim=32,
        encoder_hid_dim=512,
        cross_attention_dim=192,
        resnet_time_scale_shift="scale_shift",
    )
    pipe = diffusers.IFPipeline(*mini.load_encoder(), unet, _ddpm(), None, None, None, False)
    sampling = {**SIZE, "height": mini.CELL // 2, "width": mini.CELL // 2 * LETTERS, "clean_caption": False}
    model = Model(FAMILIES["deepfloyd"], pipe, sampling)
    cells, error = unet.up_blocks[0].resnets[-1], _error(model, lambda context: context)
    return Small(
        model,
        Trainable(unet, cells, 96, unet.encoder_hid_proj, error, 0, BATCH),
        lambda images: F.avg_pool2d(images, 2),
        lambda prompts: model.encode(prompts).tokens,
    )


PIPELINES = {build.__name__: build for build in (flux, flux3, sdxl, deepfloyd)}


def _error(
    model: Model, embed: Callable[[torch.Tensor], torch.Tensor], pooled: bool = True
) -> Callable[..., torch.Tensor]:
    """Return a function for the squared error of whatever the family predicts."""

    def error(clean: torch.Tensor, levels: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        times, *factors = model.family.noising(model.pipe, levels)
        signal, spread, from_noisy, from_prediction = (f.view(-1, *[1] * (clean.ndim - 1)) for f in factors)
        noisy = signal * clean + spread * torch.randn_like(clean)
        text = EncodedPrompts.unmasked(
            embed(context), torch.zeros(len(clean), mini.CLIP_WIDTH) if pooled else None
        )
        prediction = model.predict(noisy, times, text)[:, : clean.shape[1]].float()
        return F.mse_loss(prediction, (clean - from_noisy * noisy) / from_prediction)

    return error


def _vae() -> Any:
    """Return the miniature's own VAE, which is already trained."""
    vae, weights = mini.new_vae(), load_file(mini.WEIGHTS)
    vae.load_state_dict({key[4:]: weight for key, weight in weights.items() if key.startswith("vae.")})
    return vae.eval()


def _ddpm(**options: Any) -> Any:
    """Return a v-prediction scheduler, as a prediction of the noise says nothing at pure noise."""
    from diffusers import DDPMScheduler

    return DDPMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        **options,
    )


def _clip_tokenizer(texts: Iterable[str]) -> Any:
    from transformers import CLIPTokenizer

    learnt = mini.silent_clip()[0].train_new_from_iterator(texts, CLIP_PIECES, show_progress=False)
    pieces = json.loads(learnt.backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, pieces["merges"]))
    return CLIPTokenizer(vocab=pieces["vocab"], merges=merges, model_max_length=mini.TOKENS)
