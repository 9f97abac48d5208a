"""On a CPU that only emulates bfloat16, a full-size model multiplies in float32."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glyphsafe.adapters.bases import base as bases
from glyphsafe.adapters.bases import find_base, float32_linear


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.dtypes.add(args[-1].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["z-image", "sd3"])
def test_the_weights_stay_in_bfloat16_and_give_the_same_states(base, monkeypatch, name):
    monkeypatch.setattr(bases, "LARGE", 0)
    found = []
    for native, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(float32_linear, "cpu_has_bf16", lambda native=native: native)
        model = find_base(base(name)).load_encoders("cpu", torch.bfloat16)
        with Products() as products:
            found.append(model.encode(["A mug"]).tokens)
        assert products.dtypes == {dtype}
        assert {each.dtype for each in model.pipe.text_encoder.parameters()} == {torch.bfloat16}
    assert found[0].dtype == found[1].dtype and (found[0] - found[1]).norm() < 0.02 * found[0].norm()
