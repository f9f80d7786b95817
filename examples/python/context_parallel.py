"""Decodes over a cache that is sharded across processes, on GPUs if there are any.

torchrun --nproc-per-node 2 examples/python/context_parallel.py
"""

import os

import torch
import torch.distributed as dist

import mixmla
import mixmla.distributed
from mixmla import reference

BATCH, LENGTH, Q_LEN, HEADS = 2, 4099, 3, 16
SOFTMAX_SCALE = 192**-0.5


def make_block_table(lengths: torch.Tensor) -> mixmla.BlockTable:
    """Request b owns page b."""
    return mixmla.BlockTable(torch.arange(BATCH, dtype=torch.int32)[:, None], lengths)


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank generates the same data, and keeps every `ranks`-th token.
    torch.manual_seed(0)
    q = torch.randn(BATCH * Q_LEN, HEADS, 576, dtype=torch.bfloat16)
    rows = torch.randn(BATCH, LENGTH, 576, dtype=torch.bfloat16)
    lengths = torch.full((BATCH,), LENGTH, dtype=torch.int32)
    cache = mixmla.quantize(rows[:, rank::ranks].contiguous(), "bf16")
    index = make_block_table(mixmla.distributed.local_lengths(lengths))

    out = mixmla.distributed.decode(
        q, cache, index, global_lengths=lengths, softmax_scale=SOFTMAX_SCALE
    )

    global_cache = mixmla.Cache(rows, "bf16")
    expected = reference.decode(
        q, global_cache, make_block_table(lengths), softmax_scale=SOFTMAX_SCALE
    )
    error = reference.error(expected, out).tensor
    print(f"rank {rank}: {int(index.lengths[0])} of {LENGTH} tokens, error {error:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
