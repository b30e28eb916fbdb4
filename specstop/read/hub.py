"""Models in the local Hugging Face cache. Nothing is ever downloaded."""

import os
import re
from contextlib import suppress

from specstop.errors import OptionError
from specstop.options import PathLike
from specstop.read.storage import URL, Location, locate

IN_A_CACHE = re.compile(r"models--([^/]+)/snapshots/(\w+)")


def cached_model(name: str, revision: str | None = None) -> Location | None:
    """The folder of a Hub id, or of a path into some other machine's cache."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and seldom needed

    if found := IN_A_CACHE.search(name):
        name, revision = found[1].replace("--", "/"), found[2]
    with suppress(ValueError, OSError):  # it is no id
        if isinstance(path := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Location(os.path.dirname(path))
    return None


def locate_model(name: PathLike) -> Location:
    """A path or, if there is none of that name, a Hub id."""
    location = locate(name)
    if URL.match(location.path) or location.exists():
        return location
    if cached := cached_model(os.fspath(name)):
        return cached
    raise OptionError(
        f"{name} does not exist, and is no model in the local Hugging Face cache.",
        "give the model's folder, or fetch it first with `hf download`.",
    )
