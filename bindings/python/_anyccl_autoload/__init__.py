"""Torch runs `load` at every `import torch`. It is outside the package, so that it costs nothing unless it is wanted."""

import os

VARIABLE = "ANYCCL_REPLACE_GLOO"


def replaces_gloo() -> bool:
    text = os.environ.get(VARIABLE, "").strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off", ""):
        raise ValueError(f"{VARIABLE} = {text!r}: expected 1 or 0")
    return text in ("1", "true", "yes", "on")


def load() -> None:
    if replaces_gloo():
        import anyccl  # noqa: F401 (importing it registers the backend)
