"""Time `bake`, and protect's check of its base, on a FLUX of real size whose weights are nearly all zero.

The adapter is random, and has the layers that refine changes. It needs 25 GB of disk.
"""

import shutil
import tempfile
import time
from pathlib import Path

import click
import torch
from commands import cost_of
from sparse_flux import write_flux

from glyphsafe.adapters.adapter_file import Adapter, write_adapter
from glyphsafe.adapters.baking.baked import find_baked
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini.model import load_encoder
from glyphsafe.adapters.family import linear_layers
from glyphsafe.adapters.fingerprint import recognise, take_fingerprint
from glyphsafe.adapters.header import AdapterSettings, Header


def random_adapter(folder: Path) -> Adapter:
    base = find_base(folder)
    modules = {
        path: base.denoiser.get_submodule(path)
        for path in linear_layers(base.denoiser, base.family.text_stream)
    }
    layers = {
        path: (torch.randn(16, it.in_features) / 30, torch.randn(it.out_features, 16) / 30)
        for path, it in modules.items()
    }
    settings = AdapterSettings(fingerprint=take_fingerprint(layers, base.layer_weights))
    return Adapter(Header("flux", base.name, "sha256:0", "random", settings, 0, (), ()), layers)


@click.command()
@click.option("--scratch", type=Path, help="Where to write. [default: the system's temporary folder]")
def main(scratch: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        folder, file, out = Path(home, "flux"), Path(home, "adapter.safetensors"), Path(home, "baked")
        single = write_flux(folder, *load_encoder(), 32)
        write_adapter(adapter := random_adapter(folder), file)
        click.echo(f"{len(adapter.layers)} layers, in {single.stat().st_size / 1e9:.1f} GB of weights.")

        for name, base, config in (("A folder", folder, None), ("A single file", single, str(folder))):
            flags = ("--config", config) if config else ()
            cost = cost_of("bake", "--base", base, "--adapter", file, "--out", out, *flags)
            bases = find_base(folder), find_base(find_baked(out).source, config)
            for path, (down, up) in list(adapter.layers.items())[:12]:
                before, after = (each.layer_weights([path])[path] for each in bases)
                torch.testing.assert_close(after, (before + up @ down).to(after))
            click.echo(f"{name} bakes in {cost.seconds:.0f} s, within {cost.gigabytes:.1f} GB.")
            shutil.rmtree(out)

        # This comes last, as a command's peak memory would count what this process held.
        weights, start = find_base(folder).layer_weights(list(adapter.layers)), time.perf_counter()
        click.echo(f"Recognised as {recognise(adapter, weights.get)} in {time.perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    main()
