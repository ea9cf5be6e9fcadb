"""LoRA files of every usual format and form, as unfused PEFT adapters."""

from sdfast.models.lora.adapters import Adapters
from sdfast.models.lora.files import fetch_lora, split_weight

__all__ = ["Adapters", "fetch_lora", "split_weight"]
