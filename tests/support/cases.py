"""`Case`, the parameters of one decode call, and pytest parametrizations over cases."""

import dataclasses
import itertools

import pytest
import torch

FORMATS = ("bf16", "fp16", "fp8", "mxfp4", "fp8_block")
QUANTIZED_FORMATS = ("fp8", "mxfp4", "fp8_block")
INDEXES = ("ragged", "block_table", "page_list", "top_k")
WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32))

# On a GPU, 16 heads select the MMA kernel and 128 the WGMMA kernel.
KERNEL_HEAD_COUNTS = (16, 128)


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    format: str = "bf16"
    index: str = "block_table"
    lengths: tuple = (70, 0, 1, 193, 32)
    heads: int = 16
    q_lens: int | tuple = 1  # a tuple is passed as q_indptr
    padding_tokens: int = 0  # query tokens past q_indptr[-1]
    max_q_len: int | None = None
    causal: bool = True
    sinks: bool = False
    shard: tuple | None = None  # (rank, ranks); `lengths` are then global
    batch_invariant: bool = False

    latent_dim: int = 512
    rope_dim: int = 64
    page_size: int = 64
    shared_pages: bool = False  # every request lists the same pages
    unused_pages: bool = True  # the pool has pages that no request uses
    cache_layout: str = "dense"
    scale_layout: str = "paged"
    fill_pattern: int = 0xFFFF  # the 16-bit pattern in unused cache memory: NaN in every format

    q_type: str | None = None  # by default fp16 for an fp16 cache, else bf16
    q_layout: str = "dense"
    logit_std: float = 1.0  # the standard deviation of the logits
    q_exponent: int = 0  # queries are about 2^q_exponent
    cache_exponent: int = 0
    seed: int = 0
    page_seed: int = 0

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def width(self):
        return self.latent_dim + self.rope_dim

    @property
    def stored_lengths(self):
        rank, ranks = self.shard or (0, 1)
        return [len(range(rank, length, ranks)) for length in self.lengths]

    @property
    def tokens_per_request(self):
        if isinstance(self.q_lens, int):
            return [self.q_lens] * len(self.lengths)
        return list(self.q_lens)

    @property
    def tokens(self):
        return sum(self.tokens_per_request) + self.padding_tokens

    @property
    def q_dtype(self):
        name = self.q_type or ("fp16" if self.format == "fp16" else "bf16")
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn}[name]

    @property
    def out_dtype(self):
        return torch.float16 if self.q_dtype == torch.float16 else torch.bfloat16

    def __repr__(self):
        fields = [
            f"{field.name}={_abbreviate(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if field.name in ("format", "index", "lengths", "heads")
            or getattr(self, field.name) != field.default
        ]
        return f"Case({', '.join(fields)})"


def _abbreviate(value):
    if isinstance(value, tuple) and len(value) > 12:
        return f"({', '.join(map(str, value[:8]))}, ... {len(value)} total)"
    return repr(value)


def parametrize_cases(formats=FORMATS, indexes=INDEXES):
    """Parametrizes a test's `case` argument over the product of `formats` and `indexes`."""
    return _parametrize(itertools.product(formats, indexes))


def _parametrize(pairs):
    return pytest.mark.parametrize(
        "case", [pytest.param(Case(*pair), id="-".join(pair)) for pair in pairs]
    )


all_cases = parametrize_cases()

# Each format and each index at least once, for slow tests and those independent of the pair.
covering_cases = _parametrize(
    [
        ("bf16", "page_list"),
        ("fp16", "ragged"),
        ("fp8", "block_table"),
        ("mxfp4", "block_table"),
        ("fp8_block", "top_k"),
    ]
)

both_kernels = pytest.mark.parametrize("heads", KERNEL_HEAD_COUNTS, ids="{}heads".format)


def get_widths(format):
    return WIDTHS[:1] if format == "fp8_block" else WIDTHS


def get_q_types(format):
    return ("bf16", "fp16", "e4m3") if format in QUANTIZED_FORMATS else (format,)


def cycle_values(values, count):
    return tuple(itertools.islice(itertools.cycle(values), count))


def get_worker_count(device):
    """Returns the number of SMs of a GPU, or the number of threads on the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return torch.get_num_threads()
