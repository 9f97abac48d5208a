"""Stock pipelines of each family, a few layers deep, with random weights."""

import json
import string
from functools import cache

import diffusers
import torch
import transformers

from glyphsafe.adapters.adapter_file import FILE_NAME, Adapter, write_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini.encoders import SMOL, T5
from glyphsafe.adapters.family import linear_layers
from glyphsafe.adapters.fingerprint import take_fingerprint
from glyphsafe.adapters.header import AdapterSettings, Header
from glyphsafe.adapters.text_encoders import pipeline_encoders, record_encoders

WIDTH = 32


def clip(projected, width=WIDTH):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["<|startoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        intermediate_size=width,
        projection_dim=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=len(tokens) - 1,
    )
    encoder = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77), encoder(config)


def t5():
    config = transformers.T5Config(d_model=WIDTH, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5.fetch())
    return tokenizer, transformers.T5EncoderModel(config)


def encoders(*pairs):
    names = ("", "_2", "_3")
    return {
        f"{kind}{name}": part
        for name, pair in zip(names, pairs, strict=False)
        for kind, part in zip(("tokenizer", "text_encoder"), pair, strict=True)
    }


def vae(channels):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        latent_channels=channels,
        norm_num_groups=1,
        shift_factor=0.1,
    )


def sd3(layers=2, **options):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        pos_embed_max_size=8,
        num_layers=layers,
        num_attention_heads=layers,
        attention_head_dim=64,
        caption_projection_dim=64 * layers,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        **options,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=vae(16),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **encoders(clip(True, WIDTH // 2), clip(True, WIDTH // 2), t5()),
    )


def flux(guidance=True):
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=1,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=guidance,
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        vae=vae(16),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=guidance),
        **encoders(clip(False), t5()),
    )


def chroma():
    transformer = diffusers.ChromaTransformer2DModel(
        num_layers=2,
        num_single_layers=1,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        approximator_hidden_dim=WIDTH,
        approximator_layers=1,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.ChromaPipeline(
        transformer=transformer, vae=vae(16), scheduler=scheduler, **encoders(t5())
    )


def causal(**options):
    """A Qwen-like language model, behind SmolLM2's tokenizer, whose chat template is of the same kind."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL.fetch())
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 3, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return tokenizer, {"vocab_size": len(tokenizer), **sizes, **heads, **options}


def qwen3(kind=transformers.Qwen3Model):
    tokenizer, config = causal()
    return tokenizer, kind(transformers.Qwen3Config(**config))


def z_image(dim=96):
    transformer = diffusers.ZImageTransformer2DModel(
        dim=dim, n_layers=2, n_heads=dim // 48, n_kv_heads=dim // 48, cap_feat_dim=WIDTH, axes_dims=[16] * 3
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token, transformer.cap_embedder[0].weight):
        torch.nn.init.uniform_(token, 0.5, 1.5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ZImagePipeline(
        transformer=transformer, vae=vae(16), scheduler=scheduler, **encoders(qwen3())
    )


def qwen_image():
    tokenizer, text = causal(
        rope_parameters={"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    )
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    return diffusers.QwenImagePipeline(
        transformer=diffusers.QwenImageTransformer2DModel(
            num_layers=2, num_attention_heads=1, joint_attention_dim=WIDTH
        ),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False]
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **encoders((tokenizer, encoder)),
    )


def mistral():
    """This pads on the left, and takes a system message."""
    tokenizer, text = causal()
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = "left"
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.content[0].text }}<|im_end|>{% endfor %}"
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return tokenizer, transformers.Mistral3ForConditionalGeneration(config)


def flux2(klein=True, **options):
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=2,
        num_single_layers=1,
        num_attention_heads=1,
        joint_attention_dim=3 * WIDTH,
        guidance_embeds=not klein,
    )
    latents = diffusers.AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        norm_num_groups=1,
    )
    return (diffusers.Flux2KleinPipeline if klein else diffusers.Flux2Pipeline)(
        transformer=transformer,
        vae=latents,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **encoders(qwen3(transformers.Qwen3ForCausalLM) if klein else mistral()),
        **options,
    )


def sdxl(**options):
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=WIDTH + 6 * 8,
        cross_attention_dim=2 * WIDTH,
        **options,
    )
    return diffusers.StableDiffusionXLPipeline(
        unet=unet,
        vae=vae(4),
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", steps_offset=1),
        **encoders(clip(False), clip(True)),
    )


def deepfloyd():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        out_channels=6,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        attention_head_dim=8,
        encoder_hid_dim=WIDTH,
        cross_attention_dim=WIDTH,
        addition_embed_type="text",
        addition_embed_type_num_heads=2,
        cross_attention_norm="group_norm",
        resnet_time_scale_shift="scale_shift",
    )
    return diffusers.IFPipeline(
        unet=unet,
        scheduler=diffusers.DDPMScheduler(variance_type="learned_range", beta_schedule="squaredcos_cap_v2"),
        safety_checker=None,
        feature_extractor=None,
        watermarker=None,
        requires_safety_checker=False,
        **encoders(t5()),
    )


# The pictures are not square, so that a swap of height and width shows.
SIZE = {"height": 16, "width": 8, "num_inference_steps": 3}
T5_SIZE = {**SIZE, "max_sequence_length": 24}
FLUX2_SIZE = {**SIZE, "max_sequence_length": 72, "text_encoder_out_layers": [1, 2, 3]}
BASES = {
    "sd3": (sd3, T5_SIZE),
    "sd3.5": (lambda: sd3(dual_attention_layers=(0,), qk_norm="rms_norm"), T5_SIZE),
    "sd3-deeper": (lambda: sd3(layers=3), T5_SIZE),
    "sdxl": (sdxl, SIZE),
    "sdxl-distilled": (lambda: sdxl(time_cond_proj_dim=8), SIZE),
    "flux": (flux, T5_SIZE),
    "flux-schnell": (lambda: flux(guidance=False), T5_SIZE),
    "deepfloyd": (deepfloyd, SIZE),
    "chroma": (chroma, {**T5_SIZE, "guidance_scale": 1.0}),
    "chroma-guided": (chroma, T5_SIZE),
    "z-image": (z_image, SIZE),
    "z-image-turbo": (z_image, SIZE),
    "qwen-image": (qwen_image, SIZE),
    "flux2": (lambda: flux2(is_distilled=True), FLUX2_SIZE),
    "flux2-base": (flux2, FLUX2_SIZE),
    "flux2-dev": (lambda: flux2(klein=False), FLUX2_SIZE),
}
# One base of each family.
FAMILIES = ["sd3", "sdxl", "flux", "deepfloyd", "z-image", "qwen-image", "flux2", "chroma"]


def save(name, folder):
    build, sampling = BASES[name]
    torch.manual_seed(0)
    build().save_pretrained(folder)
    (folder / "sampling.json").write_text(json.dumps(sampling))
    return folder


@cache
def random_adapter(folder):
    """Write a random LoRA for the base in `folder`, with a true header. It is much quicker than training."""
    base, generator = find_base(folder), torch.Generator().manual_seed(0)
    layers = {}
    for path in linear_layers(base.denoiser, base.family.text_stream):
        outputs, inputs = base.denoiser.get_submodule(path).weight.shape
        shapes = (2, inputs), (outputs, 2)
        layers[path] = tuple(0.1 * torch.randn(shape, generator=generator) for shape in shapes)
    encoders = record_encoders(pipeline_encoders(base.load_encoders("cpu", torch.float32).pipe))
    fingerprint = take_fingerprint(layers, base.layer_weights)
    settings = AdapterSettings(fingerprint=fingerprint, text_encoders=encoders)
    header = Header(base.family.name, base.name, base.revision, "refine", settings, 0, (), ())
    write_adapter(Adapter(header, layers), file := folder.with_name(f"{folder.name}-adapter") / FILE_NAME)
    return file


def save_clip(folder):
    """Save a whole CLIP, with its processor, for CLIP-Score."""
    tokenizer, encoder = clip(True)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(
        text_config=encoder.config.to_dict(), vision_config=vision, projection_dim=2
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(folder)
    return folder
