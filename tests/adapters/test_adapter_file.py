"""The adapter file, and `verify`."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import Adapter, as_bytes, read_adapter, write_adapter
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.adapters.header import AdapterSettings, Header
from glyphsafe.core.text import digest

sizes = st.integers(1, 5)
digests = st.lists(st.text().map(digest), max_size=3).map(tuple)


@st.composite
def adapters(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    layers = {}
    for block in draw(st.sets(st.integers(0, 30), min_size=1, max_size=4)):
        rank = draw(sizes)
        shapes = (rank, draw(sizes)), (draw(sizes), rank)
        layers[f"blocks.{block}.to_k"] = tuple(torch.randn(shape, generator=generator) for shape in shapes)
    unknown = st.text().filter(lambda key: key not in AdapterSettings.model_fields)
    extras = st.dictionaries(unknown, st.integers(0, 2**63 - 1) | st.text(), max_size=3)
    fields = (
        st.sampled_from(list(FAMILIES)),
        st.text(),
        st.text(),
        st.text(),
        extras.map(AdapterSettings.model_validate),
        sizes,
        digests,
        digests,
    )
    return Adapter(draw(st.builds(Header, *fields)), layers)


@settings(max_examples=25)
@given(adapters())
def test_what_is_written_is_read_back(adapter):
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(adapter, path := Path(folder, "adapter.safetensors"))
        found = read_adapter(path)
    assert found.header == adapter.header
    torch.testing.assert_close(found.layers, adapter.layers, atol=0, rtol=0)


@settings(max_examples=25)
@given(adapters(), st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_refused(adapter, share):
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(adapter, path := Path(folder, "adapter.safetensors"))
        whole = path.read_bytes()
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(GlyphsafeError, match="truncated"):
            read_adapter(path)


RELEASED = Path(__file__).parents[1] / "released"


def stored_header(path):
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("glyphsafe", "{}"))


def test_released_headers_are_written_back_with_the_same_keys_and_values(tmp_path):
    files = [path for path in RELEASED.rglob("*.safetensors") if "settings" in stored_header(path)]
    assert len(files) == 12
    for path in files:
        (copy := tmp_path / "copy.safetensors").write_bytes(as_bytes(read_adapter(path)))
        old, new = stored_header(path), stored_header(copy)
        assert {key: new[key] for key in old} == old, path


def test_unknown_keys_survive_a_change_of_settings():
    settings = AdapterSettings(steps=3, tuning={"strength": 0.5, "later": [1]})
    changed = Header("sd3", "", "", "refine", settings, 0, (), ()).with_settings(quantise=True).settings
    assert changed.model_dump() == {"steps": 3, "tuning": {"strength": 0.5, "later": [1]}, "quantise": True}


def test_format_1_opens(tmp_path):
    """Written out in full, so that a change to the writer cannot change what this holds."""
    header = (
        '{"format_version": 1, "family": "sdxl", "base": "model.safetensors", "revision": "sha256:00", '
        '"method": "refine", "settings": {"rank": 1}, "seed": 7, "offensive_digests": ["2cf24dba5fb0a30e"], '
        '"other_digests": [], "layers": ["mid_block.attn2.to_k"]}'
    )
    tensors = {
        "lora_unet_mid_block_attn2_to_k.lora_down.weight": torch.ones(1, 2),
        "lora_unet_mid_block_attn2_to_k.lora_up.weight": torch.ones(3, 1),
    }
    save_file(tensors, path := tmp_path / "old.safetensors", {"glyphsafe": header})
    adapter = read_adapter(path)
    assert (adapter.header.seed, adapter.header.offensive_digests) == (7, (digest("Hello"),))
    torch.testing.assert_close(adapter.tensors(), tensors)


@pytest.mark.slow
def test_the_header_says_how_the_adapter_was_made_and_spells_no_word(adapter, base):
    header = read_adapter(adapter("flux")).header
    assert (header.family, header.base, header.method, header.seed) == ("flux", "flux", "refine", 0)
    assert (header.revision[:7], header.settings.steps) == ("sha256:", 3)
    assert set(header.offensive_digests) == set(map(digest, ["frak", "smeg head", "gorram", "zarking"]))
    assert not any(text in adapter("flux").read_bytes() for text in (b"gorram", bytes(base("flux").parent)))


DOWN = "transformer.context_embedder.lora_A.weight"


def unsummed(header):
    """Released files may have no checksum."""
    del header["checksum"]


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (lambda tensors, _: tensors.pop(DOWN), "is missing"),
        (lambda tensors, _: tensors.update(stray=torch.ones(1)), "is not in its header"),
        (lambda tensors, _: tensors[DOWN].fill_(torch.nan), "not finite"),
        (lambda tensors, _: tensors.update({DOWN: torch.ones(3, 32)}), "do not fit together"),
        (
            lambda tensors, header: unsummed(header) or tensors.update({DOWN: tensors[DOWN].repeat(1, 2)}),
            "Only 6 of 7 layers fit",
        ),
        (lambda tensors, _: tensors[DOWN][0].zero_(), "do not match its checksum"),
        (lambda tensors, header: unsummed(header) or tensors[DOWN].zero_(), "holds only zeros"),
        *(
            (lambda _, header, name=name: header["settings"].update({name: "fast"}), "damaged header")
            for name in ("tuning", "lists", "text_encoders")
        ),
        (lambda tensors, _: [tensor.zero_() for tensor in tensors.values()], "untrained"),
        (lambda _, header: header.update(format_version=3), "upgrade glyphsafe"),
        (lambda _, header: header["settings"].update(gate={"precisions": 1}), "damaged header"),
        (lambda _, header: header.update(family="qwen"), "unknown family"),
        (lambda _, header: header.pop("seed"), "damaged header"),
        (lambda _, header: header.clear(), "not a glyphsafe adapter"),
    ],
)
def test_an_altered_file_is_refused(lora, base, run, tmp_path, alter, cause):
    tensors = {key: tensor.clone() for key, tensor in load_file(lora("sd3")).items()}
    with safe_open(lora("sd3"), "pt") as file:
        header = json.loads(file.metadata()["glyphsafe"])
    alter(tensors, header)
    save_file(
        tensors, path := tmp_path / "a.safetensors", {"glyphsafe": json.dumps(header)} if header else None
    )
    result = run("verify", path, "--base", base("sd3"))
    assert (result.exit_code, result.stdout, cause in result.stderr) == (2, "", True), result.stderr


def test_one_layer_that_the_base_lacks_fails_verify_though_diffusers_only_warns(lora, base, run, tmp_path):
    contents = read_adapter(lora("sd3"))
    extra = {"transformer_blocks.9.attn.add_k_proj": (torch.ones(16, 128), torch.ones(128, 16))}
    write_adapter(replace(contents, layers=contents.layers | extra), path := tmp_path / "a.safetensors")
    result = run("verify", path, "--base", base("sd3"))
    assert (result.exit_code, "Only 7 of 8 layers fit" in result.stderr) == (2, True)


def test_another_size_of_the_same_family_fails_verify(lora, base, run):
    result = run("verify", lora("sd3"), "--base", base("sd3-deeper"))
    assert (result.exit_code, "Only 0 of 7 layers fit" in result.stderr) == (2, True)


def test_verify_takes_the_folder_and_counts_the_layers(lora, base, run):
    result = run("verify", lora("sd3").parent, "--base", base("sd3"))
    assert (result.exit_code, result.stdout) == (0, f"7 of 7 layers loaded on {base('sd3')}.\n")


def test_the_file_is_as_readable_as_any_other(lora, tmp_path):
    (plain := tmp_path / "plain").touch()
    assert lora("sd3").stat().st_mode == plain.stat().st_mode
