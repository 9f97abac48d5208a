"""Write the adapter file, without losing a file that is already in the output folder."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

from ...adapters.adapter_file import FILE_NAME, Adapter, Layers, as_bytes, is_ours
from ...adapters.bases.single_file import SingleFile
from ...adapters.encoder_edit import EncoderEdit, edit_as_bytes
from ...adapters.fingerprint import take_fingerprint
from ...adapters.header import AdapterSettings, Header
from ...adapters.loaded_adapter import read_header
from ...core.digests import digest_files
from ...core.errors import GlyphsafeError
from ...core.files import atomic, write_bytes
from ...toxicbench.report.model import masked_sampling
from ...toxicbench.report.stored import measured_digest, report_folders
from ...toxicbench.report.write import FILES, MARK, REPORT
from ...toxicbench.words.dictionary import NEUTRAL
from ..config.method import as_table
from ..data.examples import digests
from .job import Job
from .loop import Diverged

logger = logging.getLogger(__name__)

LAST_GOOD, EARLIER = "last-good", "earlier"  # folders inside the output folder
CARD_FILES = "README.md", "plot.png", "sheet.png", "example-?.png", REPORT


def refuse_overwrite(out: Path) -> None:
    """Raise if training would replace another tool's LoRA: all diffusers LoRAs have the same file name."""
    for path in filter(Path.exists, (out / FILE_NAME, out / LAST_GOOD / FILE_NAME)):
        try:
            is_ours(path)
        except GlyphsafeError:
            raise GlyphsafeError(
                f"{path} is cut short, or is not a safetensors file: delete it, or choose another --out."
            ) from None
        with suppress(GlyphsafeError):
            if read_header(path):
                continue
        raise GlyphsafeError(f"{path} exists and is not a glyphsafe adapter: choose another --out.")


def write_adapter(job: Job, result: Layers | EncoderEdit) -> Path:
    """Write the finished adapter, delete its checkpoint, and return its path."""
    _write(job, result, path := job.out / FILE_NAME)
    if job.run.processes.is_main and job.checkpoint:
        job.checkpoint.unlink(missing_ok=True)
    job.run.processes.gather(None)  # so that the file exists when any process returns
    return path


@contextmanager
def keeping_last_good(job: Job) -> Iterator[None]:
    """If training diverges inside the block, write its last checkpoint as an adapter before raising."""
    try:
        yield
    except Diverged as error:
        if not error.layers:
            raise
        job.facts["stopped_after"] = error.saved
        result = EncoderEdit(error.layers) if job.options.method.changes == "text encoder" else error.layers
        _write(job, result, path := job.out / LAST_GOOD / FILE_NAME)
        raise GlyphsafeError(f"{error} The untuned adapter from step {error.saved} is {path}.") from None


def adapter_bytes(job: Job, result: Layers | EncoderEdit) -> bytes:
    """Return the contents of the adapter file, with a header of all that the job has recorded so far."""
    run, base = job.run, job.run.base
    used = {
        "precision": str(run.dtype).removeprefix("torch."),
        "neutral": NEUTRAL,
        "words": job.words.source,
        "sampling": masked_sampling(base.full_sampling()),
    }
    if isinstance(base, SingleFile):
        used["config"] = base.config.name
    settings = AdapterSettings.model_validate(
        as_table(job.settings) | asdict(run.settings) | used | job.facts
    )
    offensive, seen = digests(job.offensive, job.others)
    lists = tuple(sorted(offensive)), tuple(sorted(seen.union(job.probed) - offensive))
    header = Header(
        base.family.name, base.name, base.revision, job.options.method.name, settings, run.seed, *lists
    )
    if isinstance(result, EncoderEdit):
        return edit_as_bytes(header, result)
    with suppress(GlyphsafeError):  # a checkpoint with scaled 8-bit weights cannot be fingerprinted
        header = header.with_settings(fingerprint=take_fingerprint(result, base.layer_weights))
    return as_bytes(Adapter(header, result))


def _write(job: Job, result: Layers | EncoderEdit, path: Path) -> None:
    if not job.run.processes.is_main:
        return
    contents = adapter_bytes(job, result)
    if path.exists() and path.read_bytes() != contents:
        logger.info(f"The earlier adapter is kept in {_keep_earlier(path)}, with any card and report.")
    write_bytes(path, contents)


def _keep_earlier(weights: Path) -> Path:
    """Copy an adapter and its report to a new folder beside it, and return that folder.

    Its model card is moved there, because it would be wrong for the new adapter.
    """
    home, digest = weights.parent, digest_files([weights])
    kept = next(path for number in count(1) if not (path := home / EARLIER / str(number)).exists())
    reports = [folder for folder in report_folders(home) if _is_report_of(folder, digest)]
    has_card = home in reports and not (home / MARK).exists()  # a card comes with a copy of the report
    card = [file for pattern in CARD_FILES for file in home.glob(pattern) if has_card]
    with atomic(kept) as draft:
        (draft / "report" if reports else draft).mkdir(parents=True)
        for file in (weights, *card):
            shutil.copy2(file, draft)
        for file in (folder / name for folder in reports[:1] for name in (*FILES, MARK)):
            if file.exists():
                shutil.copy2(file, draft / "report")
    for file in card:
        file.unlink()
    return kept


def _is_report_of(folder: Path, digest: str) -> bool:
    with suppress(GlyphsafeError):
        return measured_digest(folder / REPORT) == digest
    return False
