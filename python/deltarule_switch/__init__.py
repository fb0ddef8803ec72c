"""The entry points that vLLM and SGLang load at every start.

They lie outside `deltarule`, so that the library stays unloaded unless DELTARULE=1.
"""

import importlib
import importlib.metadata
import logging
import os

# The plugins use the engines' internals, which any release may change.
VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1"}


def vllm() -> None:
    _switch("vllm")


def sglang() -> None:
    _switch("sglang")


def _switch(engine: str) -> None:
    setting = os.environ.get("DELTARULE", "")
    if setting in ("", "0"):
        return
    logger = logging.getLogger(f"{engine}.deltarule")  # vLLM shows only its own loggers
    if setting != "1":
        logger.warning("deltarule takes no layers: expected DELTARULE=0 or 1, got %r", setting)
        return
    version, known = importlib.metadata.version(engine), VERSIONS[engine]
    if version.partition("+")[0] != known:
        logger.warning("deltarule takes no layers: expected %s %s, got %s", engine, known, version)
        return
    importlib.import_module(f"deltarule.engines.{engine}").register()
