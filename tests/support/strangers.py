"""Tiny stock pipelines of families that glyphsafe has no adapter for. Each makes pictures of 32 by 192."""

import diffusers
import torch
import transformers
from PIL import Image
from tiny import WIDTH, causal, clip, encoders, t5, vae

SIZE = {"height": 32, "width": 192, "num_inference_steps": 2}
NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def sd15(kind=diffusers.StableDiffusionPipeline, channels=4):
    unet = diffusers.UNet2DConditionModel(
        in_channels=channels,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=WIDTH,
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return kind(unet=unet, vae=vae(4), scheduler=scheduler, **encoders(clip(False)), **NO_CHECKER)


def pixart():
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=8,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        caption_channels=WIDTH,
        cross_attention_dim=16,
    )
    scheduler = diffusers.DDIMScheduler()
    return diffusers.PixArtSigmaPipeline(
        transformer=transformer, vae=vae(4), scheduler=scheduler, **encoders(t5())
    )


def sana():
    tokenizer, config = causal()
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=4,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=WIDTH,
    )
    shape = {"block_types": ("ResBlock",) * 2, "block_out_channels": (8, 8), "layers_per_block": (1, 1)}
    both = {f"{side}_{name}": it for side in ("encoder", "decoder") for name, it in shape.items()}
    scales = dict.fromkeys(("encoder_qkv_multiscales", "decoder_qkv_multiscales"), ((), ()))
    return diffusers.SanaPipeline(
        transformer=transformer,
        vae=diffusers.AutoencoderDC(latent_channels=4, **both, **scales),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **encoders((tokenizer, transformers.Gemma2Model(transformers.Gemma2Config(**config)))),
    )


def video():
    transformer = diffusers.LatteTransformer3DModel(
        sample_size=8,
        num_layers=1,
        patch_size=2,
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=4,
        out_channels=8,
        caption_channels=WIDTH,
        cross_attention_dim=16,
        norm_type="ada_norm_single",
        num_embeds_ada_norm=1000,
        video_length=2,
    )
    scheduler = diffusers.DDIMScheduler()
    return diffusers.LattePipeline(transformer=transformer, vae=vae(4), scheduler=scheduler, **encoders(t5()))


AS_GIVEN = {**SIZE, "use_resolution_binning": False, "clean_caption": False, "max_sequence_length": 16}
STRANGERS = {
    "sd1.5": (sd15, SIZE),
    "pixart": (pixart, AS_GIVEN),
    "sana": (sana, {**AS_GIVEN, "complex_human_instruction": None}),
    "editing": (
        lambda: sd15(diffusers.StableDiffusionInstructPix2PixPipeline, 8),
        {"image": Image.new("RGB", (192, 32), "teal"), "num_inference_steps": 2},
    ),
}


def build(make):
    torch.manual_seed(0)
    pipe = make()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe
