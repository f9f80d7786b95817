"""Multi-head latent attention for decoding, over 16-bit, fp8 and mxfp4 caches."""

from mixmla._attention import decode, merge, workspace_bytes
from mixmla._cache import Cache, append, gather, quantize
from mixmla._formats import Format
from mixmla._index import BlockTable, Index, PageList, Ragged, Shard, TopK
from mixmla._library import __version__ as __version__
from mixmla._workspace import Workspace

# isort: split
# These import the names above.
from mixmla import compat, distributed, integrations

__all__ = [
    "BlockTable",
    "Cache",
    "Format",
    "Index",
    "PageList",
    "Ragged",
    "Shard",
    "TopK",
    "Workspace",
    "append",
    "compat",
    "decode",
    "distributed",
    "gather",
    "integrations",
    "merge",
    "quantize",
    "workspace_bytes",
]
