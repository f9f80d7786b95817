"""Other libraries' decode calls, under their own names and signatures."""

from mixmla.compat import aiter, flash_mla, gpumode

__all__ = ["aiter", "flash_mla", "gpumode"]
