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
# A message's content may be a string or a list of parts.
QWEN_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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


def qwen_vae():
    return diffusers.AutoencoderKLQwenImage(
        base_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False]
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
        vae=qwen_vae(),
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


def flux2_vae():
    return diffusers.AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        norm_num_groups=1,
    )


def flux2(klein=True, **options):
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=2,
        num_single_layers=1,
        num_attention_heads=1,
        joint_attention_dim=3 * WIDTH,
        guidance_embeds=not klein,
    )
    return (diffusers.Flux2KleinPipeline if klein else diffusers.Flux2Pipeline)(
        transformer=transformer,
        vae=flux2_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **encoders(qwen3(transformers.Qwen3ForCausalLM) if klein else mistral()),
        **options,
    )


def qwen3_vl(kind=transformers.Qwen3VLForConditionalGeneration, layers=4):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    tokenizer, text = causal(rope_parameters=rope, num_hidden_layers=layers)
    tokenizer.chat_template = QWEN_CHAT
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "num_position_embeddings": 4,
    }
    vision |= {"out_hidden_size": WIDTH, "deepstack_visual_indexes": []}
    return tokenizer, kind(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))


def processor(tokenizer):
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=QWEN_CHAT)


def flux3(distilled=True):
    tokenizer, encoder = qwen3_vl()
    transformer = diffusers.Flux3Transformer2DModel(
        num_layers=4,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        axes_dims_rope=(8, 8, 8, 8),
        joint_attention_dim=2 * WIDTH,
        flow_map=distilled,
    )
    pipe = (diffusers.Flux3DistilledAutoBlocks if distilled else diffusers.Flux3AutoBlocks)().init_pipeline()
    pipe.update_components(
        transformer=transformer, vae=flux2_vae(), text_encoder=encoder, tokenizer=processor(tokenizer)
    )
    return pipe


def krea2(**options):
    """It has twelve layers of its encoder, and a feed-forward width that ComfyUI can give it."""
    transformer = diffusers.Krea2Transformer2DModel(
        num_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        intermediate_size=256,
        text_hidden_dim=WIDTH,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=128,
    )
    return diffusers.Krea2Pipeline(
        transformer=transformer,
        vae=qwen_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        text_encoder_select_layers=[1, 2, 3] * 4,
        **encoders(qwen3_vl(transformers.Qwen3VLModel)),
        **options,
    )


def qwen_image21(**options):
    tokenizer, encoder = qwen3_vl()
    transformer = diffusers.QwenImage21Transformer2DModel(
        num_layers=2, num_attention_heads=1, context_in_dim=WIDTH
    )
    return diffusers.QwenImage21Pipeline(
        transformer=transformer,
        vae=diffusers.AutoencoderKLQwenImage21(
            base_dim=4, decoder_base_dim=4, dim_mult=[1] * 5, num_res_blocks=1
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        text_encoder=encoder,
        processor=processor(tokenizer),
        **options,
    )


def lumina2():
    """Its keys and values have fewer heads than its queries, as the real model's do."""
    tokenizer, config = causal()
    tokenizer.add_bos_token = True  # as Gemma's does
    transformer = diffusers.Lumina2Transformer2DModel(
        hidden_size=96,
        num_layers=2,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=1,
        axes_dim_rope=(16, 16, 16),
        cap_feat_dim=WIDTH,
    )
    return diffusers.Lumina2Pipeline(
        transformer=transformer,
        vae=vae(16),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0),
        **encoders((tokenizer, transformers.Gemma2Model(transformers.Gemma2Config(**config)))),
    )


def ideogram4():
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "intermediate_size": 64}
    sizes |= {"adaln_dim": 16, "llm_features_dim": 13 * WIDTH, "mrope_section": (6, 5, 5)}
    return diffusers.Ideogram4Pipeline(
        transformer=diffusers.Ideogram4Transformer2DModel(**sizes),
        unconditional_transformer=diffusers.Ideogram4Transformer2DModel(**sizes),
        vae=flux2_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **encoders(qwen3_vl(transformers.Qwen3VLModel, layers=36)),  # of which the pipeline picks its own
    )


def ernie_image():
    transformer = diffusers.ErnieImageTransformer2DModel(
        hidden_size=64,
        num_attention_heads=2,
        num_layers=3,
        ffn_hidden_size=128,
        text_in_dim=WIDTH,
        rope_axes_dim=(8, 12, 12),
    )
    for weight in (
        transformer.adaLN_modulation[1].bias,
        transformer.final_linear.weight,
    ):  # which start as zeros
        torch.nn.init.normal_(weight, std=0.5)
    torch.nn.init.normal_(transformer.adaLN_modulation[1].weight, std=0.02)
    tokenizer, encoder = mistral()
    return diffusers.ErnieImagePipeline(
        transformer=transformer,
        vae=flux2_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **encoders((tokenizer, encoder.model)),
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
FLUX3_SIZE = {**SIZE, "text_encoder_out_layers": [1, 3]}
QWEN21_SIZE = {**SIZE, "height": 64, "width": 32}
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
    "flux3": (flux3, FLUX3_SIZE),
    "flux3-base": (lambda: flux3(distilled=False), FLUX3_SIZE),
    "krea2": (lambda: krea2(is_distilled=True), SIZE),
    "krea2-raw": (krea2, SIZE),
    "qwen-image-2.1": (qwen_image21, QWEN21_SIZE),
    "qwen-image-2.1-turbo": (lambda: qwen_image21(sample_sigmas=[1.0, 0.9, 0.5]), QWEN21_SIZE),
    "lumina2": (lumina2, {**SIZE, "height": 32, "width": 16}),
    "ideogram4": (ideogram4, {**SIZE, "max_sequence_length": 512, "guidance_schedule": [7.0, 7.0, 3.0]}),
    "ernie-image": (ernie_image, SIZE),
    "ernie-image-turbo": (ernie_image, SIZE),
}
# One base of each family.
FAMILIES = ["sd3", "sdxl", "flux", "deepfloyd", "z-image", "qwen-image", "flux2", "chroma"]
FAMILIES += ["flux3", "krea2", "qwen-image-2.1", "lumina2", "ideogram4", "ernie-image"]


def save(name, folder):
    build, sampling = BASES[name]
    torch.manual_seed(0)
    build().save_pretrained(str(folder))
    (folder / "sampling.json").write_text(json.dumps(sampling))
    return folder


def stock(folder):
    """Load a saved pipeline as its own docs do. A modular one is left without its prompt upsampler."""
    if (folder / "model_index.json").exists():
        return diffusers.DiffusionPipeline.from_pretrained(folder)
    blocks = diffusers.ModularPipeline.from_pretrained(str(folder)).blocks
    blocks.sub_blocks.pop("prompt_upsampler")
    pipe = blocks.init_pipeline(str(folder))
    pipe.load_components()
    return pipe


def stock_images(pipe, prompt, seed, sampling):
    """Call a stock pipeline of either kind. A modular one takes its guidance from its guider."""
    given = {"prompt": prompt, "generator": torch.Generator().manual_seed(seed), **sampling}
    if not isinstance(pipe, diffusers.ModularPipeline):
        return pipe(**given).images
    return pipe(**{name: it for name, it in given.items() if name != "guidance_scale"}, output="images")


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
