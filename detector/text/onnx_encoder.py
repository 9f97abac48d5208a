"""Run a BERT encoder in ONNX Runtime, in 8 bits. On a CPU that is much faster than torch for short texts."""

import io
import logging
import os
import warnings
from typing import TYPE_CHECKING, Any

from ...core.errors import GlyphsafeError, first_line
from .models import TOKENISING

if TYPE_CHECKING:
    import torch

# The block size for quantisation. A few activations are huge, so one scale for all would round off the rest.
BLOCK = 128
IN_INTEGERS = 4  # the accuracy level at which ONNX Runtime multiplies in 8 bits too


class OnnxEncoder:
    """Encodes one text at a time, so that no score depends on the other texts in a batch."""

    def __init__(self, tokenizer: Any, encoder: Any) -> None:
        import onnxruntime

        self._tokenizer, self._embeddings = tokenizer, encoder.embeddings
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # OCR needs the cores too
        try:
            contents = _quantised(_exported(encoder))
            self._session = onnxruntime.InferenceSession(
                contents, options, providers=["CPUExecutionProvider"]
            )
        except ImportError:
            raise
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
            embedded = self._embeddings(input_ids=torch.tensor([ids])).numpy()
        return torch.from_numpy(self._session.run(None, {"states": embedded})[0][0])


def _exported(encoder: Any) -> bytes:
    """Export the blocks alone. The embeddings are most of the weights, and are only looked up."""
    import torch

    class Blocks(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.blocks = encoder.encoder

        def forward(self, states: torch.Tensor) -> torch.Tensor:
            return self.blocks(states).last_hidden_state

    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        # The tracing exporter is deprecated, but takes a second. The newer one takes ten, at every start.
        warnings.simplefilter("ignore")
        example, axes = torch.zeros(1, 8, encoder.config.hidden_size), {"states": {1: "tokens"}}
        torch.onnx.export(
            Blocks().eval(), (example,), file, input_names=["states"], dynamic_axes=axes, dynamo=False
        )
    return file.getvalue()


def _quantised(contents: bytes) -> bytes:
    import onnx

    # Its import would set up the program's logging, if that has no handler yet.
    logging.root.addHandler(stand_in := logging.NullHandler())
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as library
    finally:
        logging.root.removeHandler(stand_in)
    library.logger.setLevel(logging.WARNING)
    settings = {"bits": 8, "block_size": BLOCK, "is_symmetric": True, "accuracy_level": IN_INTEGERS}
    quantiser = library.MatMulNBitsQuantizer(onnx.load_from_string(contents), **settings)
    quantiser.process()
    return quantiser.model.model.SerializeToString()
