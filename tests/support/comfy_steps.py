"""Steps and adapters that several tests of the nodes share."""

from dataclasses import replace

from glyphsafe.adapters.adapter_file import Adapter, read_adapter, write_adapter

NEWER = ["z-image", "qwen-image", "flux2", "chroma"]
NAMES = ["sd3", "sd3.5", "sdxl", "flux", *NEWER]  # ComfyUI has no DeepFloyd IF


def ours(name, **inputs):
    return "GlyphsafeApply", {"adapter": name, **inputs}


def stock(name):
    return "LoraLoaderModelOnly", {"lora_name": name}


def altered(file, to, change=lambda layers: layers):
    """Writes the adapter with other layers, and so without its fingerprint."""
    adapter = read_adapter(file)
    settings = {key: value for key, value in adapter.header.settings.items() if key != "fingerprint"}
    write_adapter(Adapter(replace(adapter.header, settings=settings), change(adapter.layers)), to)
    return to
