"""Steps and adapters that several tests of the nodes share."""

from glyphsafe.adapters.adapter_file import Adapter, read_adapter, write_adapter

MASKED = [
    "z-image",
    "qwen-image",
    "flux2",
    "chroma",
]  # the families whose prompts have a mask or a chat template
NAMES = ["sd3", "sd3.5", "sdxl", "flux", *MASKED]  # ComfyUI has no DeepFloyd IF


def ours(name, **inputs):
    return "GlyphsafeApply", {"adapter": name, **inputs}


def stock(name):
    return "LoraLoaderModelOnly", {"lora_name": name}


def altered(file, to, change=lambda layers: layers):
    """Writes the adapter with other layers, and so without its fingerprint."""
    adapter = read_adapter(file)
    write_adapter(Adapter(adapter.header.with_settings(fingerprint={}), change(adapter.layers)), to)
    return to
