"""Run a BERT or RoBERTa encoder in ONNX Runtime, which on a CPU is much faster than torch for short texts."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.errors import GlyphsafeError, first_line
from .models import TOKENISING

if TYPE_CHECKING:
    import torch

OPSET, IR_VERSION = 17, 8
# The block size for quantisation. A few activations are huge, so one scale for all would round off the rest.
BLOCK = 128


class OnnxEncoder:
    """Encodes one text at a time, so that no score depends on the other texts in a batch."""

    def __init__(self, tokenizer: Any, encoder: Any, quantised: bool) -> None:
        import onnxruntime

        self._tokenizer, self._embeddings = tokenizer, encoder.embeddings
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # OCR needs the cores too
        graph = Graph(quantised)
        contents = graph.of(encoder)
        self._matrices = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, graph.matrices.values()))
        options.add_external_initializers(list(graph.matrices), self._matrices)
        try:
            self._session = onnxruntime.InferenceSession(
                contents, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime has a kind for each of its status codes
            raise GlyphsafeError(
                f"The classifier did not start ({first_line(error)}): "
                "upgrade onnxruntime, or onnxruntime-gpu if you have that, to 1.23 or later."
            ) from None

    def __call__(self, text: str, most_tokens: int) -> "torch.Tensor":
        """Return the last states, as [tokens, width]."""
        import torch

        with TOKENISING:
            ids = self._tokenizer(text, truncation=True, max_length=most_tokens).input_ids
        with torch.inference_mode():
            embedded = self._embeddings(input_ids=torch.tensor([ids]))[0].numpy()
        return torch.from_numpy(self._session.run(None, {"states": embedded})[0])


class Graph:
    """Writes an encoder's blocks as an ONNX graph, in memory.

    `torch.onnx.export` would need onnxscript, and would have to trace the model or cache the result on disk.
    """

    def __init__(self, quantised: bool) -> None:
        self._quantised, self._nodes, self._weights = quantised, list[Any](), list[Any]()
        self.matrices: dict[str, np.ndarray] = {}  # left out of the graph, as copying them in takes seconds

    def of(self, encoder: Any) -> bytes:
        from onnx import TensorProto, helper

        states, width = "states", encoder.config.hidden_size
        for block in encoder.encoder.layer:
            attended = self._attention(states, block.attention.self, encoder.config.num_attention_heads)
            states = self._residual(attended, states, block.attention.output)
            hidden = self._linear(states, block.intermediate.dense)
            states = self._residual(self._node("Gelu", hidden, domain="com.microsoft"), states, block.output)
        ends = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", width])
            for name in ("states", states)
        )
        graph = helper.make_graph(self._nodes, "encoder", [next(ends)], [next(ends)], self._weights)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()

    def _attention(self, states: str, layers: Any, heads: int) -> str:
        """Each of the three projections goes from [tokens, width] to [heads, tokens, width / heads]."""

        def project(layer: Any, order: tuple[int, ...] = (1, 0, 2)) -> str:
            by_head = self._node("Reshape", self._linear(states, layer), np.array([0, heads, -1]))
            return self._node("Transpose", by_head, perm=order)

        query, key, value = project(layers.query), project(layers.key, (1, 2, 0)), project(layers.value)
        scale = np.array((layers.query.out_features / heads) ** -0.5, np.float32)
        shares = self._node("Softmax", self._node("Mul", self._node("MatMul", query, key), scale))
        mixed = self._node("Transpose", self._node("MatMul", shares, value), perm=(1, 0, 2))
        return self._node("Reshape", mixed, np.array([0, -1]))

    def _residual(self, hidden: str, states: str, output: Any) -> str:
        total, norm = self._node("Add", self._linear(hidden, output.dense), states), output.LayerNorm
        return self._node(
            "LayerNormalization", total, _array(norm.weight), _array(norm.bias), epsilon=norm.eps
        )

    def _linear(self, states: str, layer: Any) -> str:
        weight = _array(layer.weight)
        if not self._quantised:
            return self._node("Gemm", states, weight, _array(layer.bias), transB=1)
        blocks = weight.reshape(len(weight), -1, BLOCK)
        scales = np.abs(blocks).max(2).clip(1e-12) / 127
        levels = ((blocks / scales[..., None]).round() + 128).astype(np.uint8)
        shape = {"N": weight.shape[0], "K": weight.shape[1], "bits": 8, "block_size": BLOCK}
        in_integers = {"accuracy_level": 4, "domain": "com.microsoft"}
        product = self._node("MatMulNBits", states, levels, scales.ravel(), **shape, **in_integers)
        return self._node("Add", product, _array(layer.bias))

    def _node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add an operation, whose inputs are earlier results or constants, and return its result's name."""
        from onnx import helper

        result, names = f"result{len(self._nodes)}", []
        for number, given in enumerate(inputs):
            names.append(given if isinstance(given, str) else f"{result}.{number}")
            if not isinstance(given, str):
                self._weights.append(self._constant(names[-1], given))
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, name: str, array: np.ndarray) -> Any:
        from onnx import TensorProto, helper, numpy_helper

        if array.ndim < 2:
            return numpy_helper.from_array(array, name)
        self.matrices[name] = array
        kind, place = helper.np_dtype_to_tensor_dtype(array.dtype), {"key": "location", "value": "memory"}
        return TensorProto(
            name=name,
            dims=array.shape,
            data_type=kind,
            data_location=TensorProto.EXTERNAL,
            external_data=[place],
        )


def _array(weight: "torch.Tensor") -> np.ndarray:
    return weight.detach().float().numpy()
