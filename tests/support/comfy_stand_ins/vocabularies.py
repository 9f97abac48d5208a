"""Small tokenizers in the place of Gemma's and Mistral's, which ComfyUI reads from the models' own files."""

import io
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from .registry import ours

SIZE = 2000


def _lines():
    corpus = Path(ours("training.data").__file__).with_name("corpus")
    return (corpus / "scenes_prose.txt").read_text(encoding="utf-8").splitlines()[:400]


@cache
def gemma():
    """A SentencePiece model with Gemma's options and special ids."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_lines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        add_dummy_prefix=False,
        num_threads=1,
        minloglevel=2,
        **{f"{name}_id": number for number, name in enumerate(("pad", "eos", "bos", "unk"))},
    )
    return model.getvalue()


@cache
def mistral(_):
    """What ComfyUI's `load_mistral_tokenizer` returns: a byte-level BPE, whose start token has the id 1."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    special, letters = ["<unk>", "<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=special, initial_alphabet=letters, show_progress=False
    )
    tokenizer.train_from_iterator(_lines(), trainer)
    return {"tokenizer_object": tokenizer, "legacy": False}
