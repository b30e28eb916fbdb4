"""Requests to the Hub, through `huggingface_hub`, which holds the endpoint and the token."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from specstop.errors import RunError
from specstop.hints import flag, say
from specstop.read.storage import cause

T = TypeVar("T")
TRIES, TRIES_WHEN_LIMITED = 3, 8
LONGEST_WAIT = 600  # seconds
TIMEOUT = 60  # seconds of silence
RESUME = say("try again later. With {}, a scan goes on where it ended.", flag("log", "FILE"))

logger = logging.getLogger("specstop")


class Entry(NamedTuple):
    size: int
    content: str | None  # a hash of it; None for a folder


def revisions(repository: str) -> list[str]:
    from huggingface_hub import HfApi  # slow to import, and seldom needed

    refs = _patiently(repository, lambda: HfApi().list_repo_refs(repository))
    return list(dict.fromkeys(ref.name for ref in (*refs.branches, *refs.tags)))


def tree(repository: str, revision: str) -> dict[str, Entry]:
    """Every file and folder of a revision, by its path."""
    from huggingface_hub import HfApi

    def listed() -> list[Any]:
        return list(HfApi().list_repo_tree(repository, revision=revision, recursive=True))

    return {
        each.path: Entry(getattr(each, "size", 0), getattr(each, "blob_id", None))
        for each in _patiently(f"{repository}@{revision}", listed)
    }


class Download:
    """Byte ranges of one file."""

    def __init__(self, repository: str, revision: str, path: str) -> None:
        from huggingface_hub import hf_hub_url

        self._name = f"{repository}@{revision}"
        self._url = hf_hub_url(repository, path, revision=revision)
        self._stored_at: str | None = None

    def read(self, start: int, stop: int) -> bytes:
        response = _patiently(self._name, lambda: self._get(f"bytes={start}-{stop - 1}"))
        if len(data := response.content) == stop - start:
            return bytes(data)
        raise RunError(
            f"{self._name} gave {len(data):,} bytes where {stop - start:,} were asked for.",
            "this server does not serve byte ranges. Check HF_ENDPOINT, or use `hf download`.",
        )

    def _get(self, byte_range: str) -> Any:
        """The Hub redirects to a signed address. Further requests there count against no limit."""
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        headers = {"Range": byte_range, "Accept-Encoding": "identity"}
        if self._stored_at:
            response = get_session().get(self._stored_at, headers=headers, timeout=TIMEOUT)
            if response.status_code == 206:
                return response
        headers |= build_hf_headers(library_name="specstop")
        response = get_session().get(self._url, headers=headers, timeout=TIMEOUT)
        hf_raise_for_status(response)
        needs_token = "authorization" in response.request.headers
        self._stored_at = str(response.url) if response.history and not needs_token else None
        return response


class _Pause:
    """When one request is told to wait, every thread waits."""

    until = 0.0


def _patiently(name: str, request: Callable[[], T]) -> T:
    tried = 0
    while True:
        time.sleep(max(0.0, _Pause.until - time.monotonic()))
        try:
            return request()
        except Exception as error:  # the library's, and those of either of its HTTP clients
            tried += 1
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            if status == 429 and tried < TRIES_WHEN_LIMITED:
                _wait_as_told(getattr(response, "headers", {}), tried)
            elif (status or 500) >= 500 and tried < TRIES and not isinstance(error, ValueError):
                time.sleep(0.25 * 2**tried)
            else:
                raise _explained(name, error, status) from None


def _wait_as_told(headers: Any, tried: int) -> None:
    window = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    told = window or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    seconds = min(LONGEST_WAIT, int(told[1]) if told else 2**tried)
    if seconds > 5 and _Pause.until < time.monotonic():
        logger.warning("The Hub limits the rate of requests. Waiting %d seconds.", seconds)
    _Pause.until = max(_Pause.until, time.monotonic() + seconds)


def _explained(name: str, error: Exception, status: int | None) -> RunError:
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    if isinstance(error, errors.GatedRepoError):
        return RunError(
            f"{repository} is a gated repository, and you have no access to it.",
            "ask for access on its page, and log in with `hf auth login` or HF_TOKEN.",
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return RunError(
            f"the repository {repository} does not exist on the Hub, or is private.",
            "check its name. For a private one, log in with `hf auth login` or HF_TOKEN.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return RunError(
            f"{repository} has no revision {revision}.",
            f"take all of its numbered revisions with 'hf://{repository}@*'.",
        )
    if status == 429:
        return RunError(f"the Hub's rate limit keeps refusing requests for {name}.", RESUME)
    if status and status < 500:
        return RunError(
            f"the Hub answers {status} for {name}.", "check the name, your token and HF_ENDPOINT."
        )
    why = f"it answers {status}" if status else cause(error)[:200]
    return RunError(f"the Hub cannot be reached for {name}: {why}.", RESUME)
