"""Find out what is installed and what is missing. A model counts as present only if it loads."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import get_token, hf_hub_download
from packaging.requirements import Requirement

from ...core.errors import GlyphsafeError, first_line

OK, MISSING, OPTIONAL = "ok", "MISSING", "optional"
EXTRAS = {
    "diffusers": "train, eval and protect",
    "ocr": "reading text in images",
    "detector": "check and scan",
    "paper": "EasyOCR and --protocol paper",
    "quantise": "--quantise",
}


class Diagnosis(NamedTuple):
    state: str
    part: str
    detail: str


def examine(fetch: bool, easyocr: bool) -> Iterator[Diagnosis]:
    """Yield a diagnosis for each part. Missing models are downloaded only with `fetch`.

    EasyOCR's models are downloaded only if `easyocr` is true as well.
    """
    for extra, use in EXTRAS.items():
        optional = extra == "quantise" or (extra == "paper" and not easyocr)
        yield _libraries(extra, use, OPTIONAL if optional else MISSING)
    yield _try_loading("Device", _device, "install torch")
    cure = "go online, and run `glyphsafe doctor --fetch{}`"
    yield _try_loading("RapidOCR's models", _rapidocr, "reinstall rapidocr")
    yield _tesseract()
    yield _try_loading("The classifier", lambda: _classifier(fetch), cure.format(""))
    for base in ("mini", "mini-llm"):
        part = f"The text encoder of {base}, for the demo"
        yield _try_loading(part, partial(_encoder, base, fetch), cure.format(""), OPTIONAL)
    if_absent = MISSING if easyocr else OPTIONAL
    yield _try_loading(
        "EasyOCR's models", lambda: _easyocr(fetch and easyocr), cure.format(" --ocr both"), if_absent
    )
    if get_token():
        yield Diagnosis(OK, "Hub token", "one is set. `glyphsafe release --dry-run` checks it.")
    else:
        yield Diagnosis(
            OPTIONAL, "Hub token", "none. For gated models and for publishing, run `hf auth login`."
        )


def _libraries(extra: str, use: str, if_absent: str) -> Diagnosis:
    found, faults = [], []
    for need in map(Requirement, requires("glyphsafe") or ()):
        if need.name != "glyphsafe" and need.marker and need.marker.evaluate({"extra": extra}):
            try:
                found.append(f"{need.name} {version(need.name)}")
                if not need.specifier.contains(version(need.name), prereleases=True):
                    faults.append(f"{found[-1]} is not {need.specifier}")
            except PackageNotFoundError:
                faults.append(f"{need.name} is not installed")
    if faults:
        cure = f'In the glyphsafe folder, run pip install ".[{extra}]"'
        return Diagnosis(if_absent, f"Libraries for {use}", f"{', '.join(faults)}. {cure}.")
    return Diagnosis(OK, f"Libraries for {use}", ", ".join(found))


def _try_loading(part: str, load: Callable[[], str], cure: str, if_absent: str = MISSING) -> Diagnosis:
    try:
        return Diagnosis(OK, part, load())
    except Exception as error:  # a broken install raises every kind
        return Diagnosis(
            if_absent, part, f"not usable ({first_line(error.__cause__ or error)[:90]}). To fix it, {cure}."
        )


def _device() -> str:
    cuda = import_module("torch").cuda
    if not cuda.is_available():
        return "the CPU. Training for a real model needs a GPU."
    return f"{cuda.get_device_name()}, with {cuda.mem_get_info()[0] / 1e9:.0f} GB free"


def _rapidocr() -> str:
    from ...detector.image.rapid_ocr import RapidOCR

    RapidOCR()
    return "they load"


def _tesseract() -> Diagnosis:
    from ...detector.image.tesseract import MODELS, installed

    part = "Tesseract, for Cyrillic, Greek, Korean, Arabic and Devanagari"
    try:
        lacking = sorted(MODELS.keys() - installed())
    except GlyphsafeError as error:
        return Diagnosis(MISSING, part, str(error))
    if not lacking:
        return Diagnosis(OK, part, f"it has {', '.join(MODELS)}")
    packages = " ".join(f"tesseract-ocr-{model}" for model in lacking)
    cure = f"Run `apt install {packages}`, or on a Mac `brew install tesseract-lang`"
    return Diagnosis(
        OPTIONAL, part, f"no model for {', '.join(lacking)}, so such lettering gets `error`. {cure}."
    )


def _easyocr(fetch: bool) -> str:
    from ...detector.image.easy_ocr import EasyOCR

    EasyOCR(["en"], "cpu", offline=not fetch)
    return "they load"


def _classifier(fetch: bool) -> str:
    from ...detector.text.models import REVISIONS
    from ...detector.text.text_model import ENCODER, load_encoder

    # Load from the cached folder: given a Hub id, transformers goes online even with local_files_only.
    local = partial(
        hf_hub_download, ENCODER, "config.json", revision=REVISIONS.get(ENCODER), local_files_only=True
    )
    load_encoder(ENCODER if fetch else str(Path(local()).parent))
    return f"{ENCODER} loads"


def _encoder(base: str, fetch: bool) -> str:
    from ...adapters.bases.mini import llm, model
    from ...adapters.bases.mini.encoders import SMOL, T5
    from ...core.quiet import quiet

    miniature, encoder = (model, T5) if base == "mini" else (llm, SMOL)
    with quiet(("transformers",)):
        miniature.load_encoder(offline=not fetch)
    return f"{encoder.repo} loads"
