"""Absorbed decoding for the MLA models of Hugging Face transformers."""

from mixmla.integrations.transformers.attention import enable
from mixmla.integrations.transformers.cache import LatentLayer

__all__ = ["LatentLayer", "enable"]
