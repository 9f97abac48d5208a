"""A small client for ComfyUI's HTTP API: queue a workflow, wait for it, and download its picture.

`comfyui-api-client` 0.1.0 is not used, because it cannot be imported, and has no time-outs.
"""

import io
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests
from PIL import Image

from ...core.errors import GlyphsafeError

ANSWER_WITHIN = 30  # seconds, for any one request


class Stopped(GlyphsafeError):
    """A glyphsafe guard in the workflow refused the job."""


class Client:
    def __init__(self, url: str, timeout: float, masked: Callable[[str], str] = str) -> None:
        """A job may take `timeout` seconds. The server's errors can quote a prompt, so they are `masked`."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        except ValueError:
            raise GlyphsafeError("--comfy must be an address, such as http://127.0.0.1:8188.") from None
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._shown = parts.netloc.rpartition("@")[2]  # without any password
        self._timeout, self._masked, self._session = timeout, masked, requests.Session()

    def has_node(self, kind: str) -> bool:
        return kind in self._json(self._ask("GET", f"/object_info/{kind}"))

    def lora_metadata(self, name: str) -> dict[str, str]:
        answer = self._ask("GET", "/view_metadata/loras", params={"filename": name})
        return self._json(answer) if answer.ok else {}

    def run(self, graph: dict[str, Any]) -> dict[str, Any]:
        """Return what each node showed, by its id. A job that is given up is also cancelled."""
        answer = self._ask("POST", "/prompt", json={"prompt": graph})
        queued = self._json(answer, also=400)
        try:
            if not answer.ok or queued.get("node_errors"):  # ComfyUI would run the valid part
                raise GlyphsafeError(f"ComfyUI refused the workflow. {self._masked(_refusal(queued))}")
            entry = self._wait(queued["prompt_id"])
        except BaseException:
            if "prompt_id" in queued:
                self._cancel(queued["prompt_id"])
            raise
        events = dict(entry["status"]["messages"])
        if fault := events.get("execution_error"):
            kind = Stopped if fault["exception_type"].endswith(".errors.Blocked") else GlyphsafeError
            message = self._masked(" ".join(fault["exception_message"].split()))
            raise kind(f"ComfyUI failed in node {fault['node_id']} ({fault['node_type']}): {message}")
        if entry["status"]["status_str"] != "success":
            raise GlyphsafeError("The job was cancelled in ComfyUI: run the command again to resume.")
        return entry["outputs"]

    def picture(self, shown: dict[str, Any]) -> Image.Image:
        """Download the first image of a node's output."""
        if not shown.get("images"):
            raise GlyphsafeError("The workflow ran, but gave no image.")
        answer = self._ask("GET", "/view", params=shown["images"][0])
        try:
            with Image.open(io.BytesIO(answer.content)) as image:
                return image.convert("RGB")
        except OSError:
            raise GlyphsafeError(f"ComfyUI at {self._shown} did not return the image.") from None

    def _wait(self, job: str) -> dict[str, Any]:
        start = time.monotonic()
        while not (entry := self._json(self._ask("GET", f"/history/{job}")).get(job)):
            if (waited := time.monotonic() - start) > self._timeout:
                raise GlyphsafeError(
                    f"ComfyUI gave no picture in {self._timeout:g} s: raise --timeout, and run again."
                )
            time.sleep(min(0.02 + waited / 10, 1))
        return entry

    def _cancel(self, job: str) -> None:
        with suppress(GlyphsafeError):  # the first fault is the one to report
            self._ask("POST", "/queue", json={"delete": [job]})
            # An older ComfyUI interrupts whatever is running, which may be somebody else's job.
            if any(item[1] == job for item in self._json(self._ask("GET", "/queue"))["queue_running"]):
                self._ask("POST", "/interrupt", json={"prompt_id": job})

    def _ask(self, method: str, path: str, **options: Any) -> requests.Response:
        patience = min(ANSWER_WITHIN, max(self._timeout, 2))
        try:
            return self._session.request(method, self._url + path, timeout=patience, **options)
        except requests.Timeout:
            raise GlyphsafeError(f"ComfyUI at {self._shown} did not answer in {patience:g} s.") from None
        except requests.RequestException as error:
            raise GlyphsafeError(
                f"ComfyUI at {self._shown} cannot be reached ({type(error).__name__}): start it, "
                "and check --comfy."
            ) from None

    def _json(self, answer: requests.Response, also: int = 200) -> dict[str, Any]:
        with suppress(ValueError):
            if answer.status_code in (200, also) and isinstance(found := answer.json(), dict):
                return found
        raise GlyphsafeError(
            f"{self._shown} did not answer as ComfyUI does (HTTP {answer.status_code}): check --comfy."
        )


def _refusal(answer: dict[str, Any]) -> str:
    faults = [
        f"Node {node} ({found['class_type']}): {error['message']}: {error['details'][:200]}"
        for node, found in answer.get("node_errors", {}).items()
        for error in found["errors"]
    ]
    error = answer.get("error")
    return " ".join(
        "; ".join(faults or [str(error.get("message") if isinstance(error, dict) else error)]).split()
    )
