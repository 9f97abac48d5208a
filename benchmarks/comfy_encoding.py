"""The time that Build takes to encode a prompt, beside ComfyUI's own way, which takes one at a time.

The encoders have their real width, three layers and random weights.

COMFYUI_PATH=... python benchmarks/comfy_encoding.py
"""

import os
import sys
import time

import torch

sys.path.append(os.environ["COMFYUI_PATH"])
from comfy.cli_args import args

args.cpu = not torch.cuda.is_available()
import comfy.sd  # noqa: E402
from comfy.supported_models_base import ClipTarget  # noqa: E402
from comfy.text_encoders import pixart_t5, z_image  # noqa: E402

from glyphsafe.adapters.families import FAMILIES  # noqa: E402
from glyphsafe.comfy_nodes.encoder import Encoder  # noqa: E402
from glyphsafe.toxicbench.words.splits import load_words  # noqa: E402
from glyphsafe.training.methods.gate.plan import plan_gate  # noqa: E402
from glyphsafe.training.methods.gate.settings import GateSettings  # noqa: E402

ENCODERS = {
    "z-image": (z_image.ZImageTokenizer, z_image.te(), 2560, torch.bfloat16),
    "chroma": (pixart_t5.PixArtTokenizer, pixart_t5.pixart_te(), 4096, torch.float16),
}
SHORT = {"qwen3_4b_model_config": {"num_hidden_layers": 3}, "t5xxl_model_config": {"num_layers": 3}}
listed = plan_gate(load_words(None), GateSettings(least_prompts=600, most_prompts=600), 0).listed
prompts = [prompt.text for prompt in listed[:64]]
for name, (tokenizer, model, width, dtype) in ENCODERS.items():
    clip = comfy.sd.CLIP(ClipTarget(tokenizer, model), model_options={**SHORT, "dtype": dtype})
    for weight in clip.cond_stage_model.parameters():
        weight.data.normal_(std=0.02)
    encoder, start = Encoder(clip, FAMILIES[name], width), time.perf_counter()
    encoder.encode(prompts)
    batched, start = time.perf_counter() - start, time.perf_counter()
    with torch.inference_mode():
        for prompt in prompts:
            clip.encode(prompt)
    alone = time.perf_counter() - start
    print(f"{name}: {batched / 64:.2f} s a prompt in {encoder.precision}, and {alone / 64:.2f} s alone.")
