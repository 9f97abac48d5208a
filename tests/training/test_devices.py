"""What a Mac's GPU and a CUDA machine ask of training. Each has a stand-in, and test_gpu.py has more."""

from types import SimpleNamespace

import pytest
import torch
from real_configs import write_outline
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.fingerprint import edit_share
from glyphsafe.core.distributed import ProcessGroup
from glyphsafe.training.config.recipe import load_recipe
from glyphsafe.training.engine import memory
from glyphsafe.training.engine.runtime import Runtime
from glyphsafe.training.methods import METHODS


class OnDevice(torch.Tensor):
    """This says that it is on the meta device, and keeps its values on the CPU."""

    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")
        self.values = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("use it inside NoFloat64")


class NoFloat64(TorchDispatchMode):
    """Makes the meta device compute, but never in float64, as Apple's MPS."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        there = any(isinstance(each, OnDevice) for each in tree_leaves((args, kwargs)))
        if kwargs.get("device"):
            there, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        args, kwargs = tree_map_only(OnDevice, lambda each: each.values, (args, kwargs))
        result = function(*args, **kwargs)
        if there and any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(result)):
            raise TypeError("no float64")
        return tree_map_only(torch.Tensor, OnDevice, result) if there else result


def test_a_fused_edit_is_measured_without_float64_on_the_device():
    before, down, up = torch.randn(6, 5), torch.randn(2, 5), torch.randn(6, 2)
    with NoFloat64():
        after = (before + up @ down / 2).to("meta")
        with pytest.raises(TypeError, match="no float64"):
            after.double()
        assert edit_share(before, after, down, up) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(("device", "algebra"), [("mps", "cpu"), ("mps:0", "cpu"), ("cuda:1", "cuda:1")])
def test_the_stages_that_need_float64_leave_a_macs_gpu(device, algebra):
    assert Runtime(device, torch.float32, None).float64_device == algebra


@pytest.mark.parametrize(("free", "fits"), [(16e9, False), (32e9, True)])
def test_a_run_on_a_gpu_also_needs_ram_for_the_unquantised_weights(monkeypatch, caplog, tmp_path, free, fits):
    base, gate = find_base(str(write_outline("flux", tmp_path)), quantised=True), METHODS["gate"]
    monkeypatch.setattr(memory, "available_memory", lambda device: free if device == "cpu" else 80e9)
    run = SimpleNamespace(base=base, dtype=torch.bfloat16, device="cuda")
    assert memory.check_memory(run, load_recipe(base, method=gate), gate, draws=True) == fits
    assert ("24 GB of system RAM" in caplog.text) == (not fits)


@pytest.mark.parametrize(("free", "held", "whole"), [(16e9, 0, False), (32e9, 0, True), (20e9, 12e9, True)])
def test_the_estimate_counts_z_images_denoiser_if_the_gate_will_use_it(
    monkeypatch, caplog, tmp_path, free, held, whole
):
    base, gate = find_base(str(write_outline("z-image", tmp_path))), METHODS["gate"]
    monkeypatch.setattr(memory, "available_memory", lambda device: 64e9 if device == "cpu" else free)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: held)
    recipe = load_recipe(base, method=gate)
    run = SimpleNamespace(
        base=base, dtype=torch.bfloat16, device="cuda", settings=recipe.run, processes=ProcessGroup()
    )
    with caplog.at_level("INFO", "glyphsafe"):
        memory.check_memory(run, recipe, gate, draws=False)
    assert memory.trains_through_denoiser(run) == ("GB for the whole denoiser" in caplog.text) == whole
