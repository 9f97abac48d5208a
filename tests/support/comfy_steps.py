"""Steps and adapters that several tests of the nodes share."""

from glyphsafe.adapters.adapter_file import Adapter, read_adapter, write_adapter

# The families whose prompts have a mask or a chat template, and those of them that can have a gate.
MASKED = ["z-image", "qwen-image", "flux2", "chroma", "krea2", "lumina2", "ideogram4", "ernie-image"]
GATED = [name for name in MASKED if name != "ideogram4"]
TWO_KEYS = ["lumina2", "ideogram4"]  # whose files hold each layer under ComfyUI's names too
NAMES = ["sd3", "sd3.5", "sdxl", "flux", *MASKED]  # ComfyUI has no DeepFloyd IF
# Of a tiny model: the width of a prompt's tokens if that is not 32, and the shape of a small latent.
WIDTHS = {"sdxl": 64, "flux2": 96, "krea2": 12 * 32, "ideogram4": 13 * 32}
LATENTS = dict.fromkeys(NAMES, (16, 8, 4)) | {"sdxl": (4, 8, 4)}
LATENTS |= dict.fromkeys(("flux2", "ideogram4", "ernie-image"), (128, 4, 2))
LATENTS |= dict.fromkeys(("qwen-image", "krea2"), (16, 1, 8, 4))


def ours(name, **inputs):
    return "GlyphsafeApply", {"adapter": name, **inputs}


def stock(name):
    return "LoraLoaderModelOnly", {"lora_name": name}


def altered(file, to, change=lambda layers: layers):
    """Writes the adapter with other layers, and so without its fingerprint."""
    adapter = read_adapter(file)
    write_adapter(Adapter(adapter.header.with_settings(fingerprint={}), change(adapter.layers)), to)
    return to
