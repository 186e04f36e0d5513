"""Torch runs `load` at every `import torch`.

This module is outside the `anyccl` package, so that anyccl is imported only if `ANYCCL_REPLACE_GLOO` asks for it.
"""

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
