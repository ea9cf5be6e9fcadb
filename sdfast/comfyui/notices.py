"""What users read in ComfyUI's log."""

import logging
from functools import cache

log = logging.getLogger("sdfast")


@cache
def tell(notice: str) -> None:
    """Once, however many steps and runs it holds for."""
    log.warning("sdfast: %s", notice)


def tell_fallback(network: str, reason: object) -> None:
    tell(f"the {network} runs on ComfyUI's code, because {reason}")
