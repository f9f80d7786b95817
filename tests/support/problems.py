"""The input tensors of a `Case`. Memory that must not be read, or must be written, is poisoned."""

import dataclasses
import functools
import gc
import math

import torch

import mixmla
from mixmla import reference
from support.caches import E4M3, E4M3_MAX, encode_rows, make_cache, make_poisoned
from support.cases import Case
from support.checks import assert_accurate, assert_same_results, view_as_bits
from support.indexes import (
    INDEX_TYPES,
    allocate_slots,
    expand_segments,
    get_allocated_lengths,
    make_index_tensors,
    make_indptr,
    make_int32,
)

Q_LAYOUTS = ("dense", "pair", "head_major", "odd_address")

# Random caches repeat this many encoded rows, which is far faster than encoding each. It is prime,
# so no tile or page size divides it.
DISTINCT_ROWS = 2039


@dataclasses.dataclass
class Problem:
    case: Case
    q: torch.Tensor | tuple
    cache: mixmla.Cache
    index_tensors: list
    options: dict  # the keyword arguments that reference.decode also takes
    table: torch.Tensor | None
    slots: torch.Tensor  # of each stored token, in request order

    @property
    def device(self):
        return self.cache.data.device

    @property
    def index(self):
        return INDEX_TYPES[self.case.index](*self.index_tensors)

    @property
    def all_options(self):
        hint = {"max_q_len": self.case.max_q_len} if "q_indptr" in self.options else {}
        return {**self.options, **hint, "batch_invariant": self.case.batch_invariant}

    def make_out(self):
        shape = (self.case.tokens, self.case.heads, self.case.latent_dim)
        return make_poisoned(shape, self.case.out_dtype, self.device)

    def get_workspace_bytes(self):
        return mixmla.workspace_bytes(self.q, self.cache, self.index, **self.all_options)

    def make_workspace(self):
        return mixmla.Workspace(self.device, nbytes=self.get_workspace_bytes())

    def call_decode(self, **arguments):
        """Calls `mixmla.decode` with no poisoning; `arguments` override the options."""
        arguments = {**self.all_options, "return_lse": True, **arguments}
        return mixmla.decode(self.q, self.cache, self.index, **arguments)

    def decode(self, workspace=None):
        """Returns (out, lse), computed with a poisoned output and workspace."""
        workspace = self.make_workspace() if workspace is None else workspace
        workspace.partials.fill_(0xFF)
        out = self.make_out()
        # The library allocates lse, and is likely to be given this memory.
        make_poisoned(out.shape[:2], torch.float32, self.device)
        return self.call_decode(out=out, workspace=workspace)

    def compute_reference(self):
        return reference.decode(self.q, self.cache, self.index, **self.options)

    def assert_accurate(self, result, expected=None):
        __tracebackhide__ = True
        expected = self.compute_reference() if expected is None else expected
        assert_accurate(expected, *result, self.case, self._describe_token)

    def check_decode(self, expected=None):
        """Decodes twice in one workspace; asserts accuracy, and that the runs are bitwise equal."""
        __tracebackhide__ = True
        workspace = self.make_workspace()
        first, second = self.decode(workspace), self.decode(workspace)
        self.assert_accurate(first, expected)
        assert_same_results(second, first, f"{self.case}\nsecond run against the first")
        return first

    def set_lengths(self, lengths):
        """Shortens requests by rewriting the index in place, as a server does between replays."""
        self.case = self.case.replace(lengths=tuple(lengths))
        updated = make_index_tensors(self.case, self.table, self.device)
        for old, new in zip(self.index_tensors, updated, strict=True):
            old.fill_(-1)[tuple(slice(size) for size in new.shape)] = new

    def map_tensors(self, function):
        """Returns a copy of the problem with each tensor replaced by `function(tensor)`."""

        def apply(value):
            if isinstance(value, torch.Tensor):
                return function(value)
            if isinstance(value, mixmla.Shard):
                return mixmla.Shard(value.rank, value.ranks, function(value.global_lengths))
            return tuple(map(function, value)) if isinstance(value, tuple) else value

        data, scale = function(self.cache.data), apply(self.cache.scale)
        return dataclasses.replace(
            self,
            q=apply(self.q),
            cache=mixmla.Cache(
                data, self.case.format, scale=scale, latent_dim=self.case.latent_dim
            ),
            index_tensors=[function(tensor) for tensor in self.index_tensors],
            options={name: apply(value) for name, value in self.options.items()},
        )

    def get_tensors(self):
        tensors = []
        self.map_tensors(lambda tensor: tensors.append(tensor) or tensor)
        return tensors

    def _describe_token(self, token):
        requests, query_offsets = expand_segments(self.case.tokens_per_request)
        if token >= len(requests):
            return f"token {token} (padding)"
        request, query = int(requests[token]), int(query_offsets[token])
        length = self.case.stored_lengths[request]
        return f"token {token} (query {query} of request {request}, length {length})"


def make_problem(case, encoded, queries, softmax_scale, row_indices=None):
    """Stored token i is row `row_indices[i]` of `encoded`; by default each request cycles them."""
    device = queries.device
    num_pages, table, slots = allocate_slots(case)
    if row_indices is None:
        row_indices = expand_segments(get_allocated_lengths(case))[1] % len(encoded.data)
    slots = slots.to(device)
    cache = make_cache(case, num_pages, encoded, torch.as_tensor(row_indices).to(device), slots)

    options = {"softmax_scale": softmax_scale, "causal": case.causal}
    if case.q_dtype == E4M3:
        amax = queries.abs().max() if queries.numel() else queries.new_ones(())
        options["q_scale"] = amax.reshape(1) / E4M3_MAX
        queries = (queries / options["q_scale"]).clamp(-E4M3_MAX, E4M3_MAX)
    if isinstance(case.q_lens, tuple) and case.index != "top_k":
        options["q_indptr"] = make_indptr(case.q_lens, device)
    if case.sinks:
        options["sinks"] = make_random_sinks(case.heads, device)
    if case.shard is not None:
        options["shard"] = mixmla.Shard(*case.shard, make_int32(case.lengths, device))

    q = queries.to(case.q_dtype, copy=True)
    view_as_bits(q)[case.tokens - case.padding_tokens :] = -1
    tensors = make_index_tensors(case, table, device)
    return Problem(case, _apply_q_layout(case, q), cache, tensors, options, table, slots)


def make_random_problem(case, device):
    queries = make_random_queries(case, device) * 2.0**case.q_exponent
    magnitude = 2.0 ** (case.q_exponent + case.cache_exponent)
    softmax_scale = case.logit_std / (math.sqrt(case.width) * magnitude)
    encoded = make_random_encoded(case.format, case.width, case.cache_exponent, device)
    row_indices = (case.seed + torch.arange(sum(get_allocated_lengths(case)))) % DISTINCT_ROWS
    return make_problem(case, encoded, queries, softmax_scale, row_indices)


def check_decode(case, device):
    """Checks `case` on random data against the reference."""
    __tracebackhide__ = True
    return make_random_problem(case, device).check_decode()


def make_normal(shape, device, seed=0):
    """Samples N(0, 1) on the CPU, so that both back ends get the same data."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def make_random_queries(case, device):
    return make_normal((case.tokens, case.heads, case.width), device, case.seed + 1000)


def make_random_rows(count, width, device, seed=0):
    """Returns rows of RMS 1 whose blocks differ in magnitude, to expose a misindexed scale."""
    block_scales = (
        make_normal((count, width // 32, 1), "cpu", seed + 1).clamp(-2, 2).mul(0.6).exp2()
    )
    rows = (make_normal((count, width // 32, 32), "cpu", seed) * block_scales).flatten(1)
    return (rows / rows.square().mean().sqrt()).to(device)


def make_random_sinks(heads, device):
    sinks = 2 + 2 * make_normal((heads,), device, seed=2).clamp(-2, 2)
    sinks[1::5] = -math.inf
    return sinks


@functools.lru_cache(maxsize=64)
def make_random_encoded(format, width, exponent, device):
    return encode_with_fp32_scales(
        make_random_rows(DISTINCT_ROWS, width, device) * 2.0**exponent, format
    )


def encode_with_fp32_scales(rows, format):
    """Like `encode_rows`, but with fp8_block scales that are not powers of two."""
    if format != "fp8_block":
        return encode_rows(rows, format)
    return encode_rows(rows, format, rows[:, :512].unflatten(1, (4, 128)).abs().amax(-1) / E4M3_MAX)


def _apply_q_layout(case, q):
    tokens, heads, width = q.shape

    def allocate(*shape):
        return make_poisoned(shape, q.dtype, q.device)

    def copy_bits(view, values):
        view_as_bits(view).copy_(view_as_bits(values))
        return view

    if case.q_layout == "head_major":
        return copy_bits(allocate(heads, tokens, width).transpose(0, 1), q)
    if case.q_layout == "odd_address":
        return copy_bits(allocate(tokens, heads, width + 3)[..., 1 : 1 + width], q)
    if case.q_layout == "pair":  # as vLLM passes it
        latent = allocate(heads, tokens, case.latent_dim).transpose(0, 1)
        rope = allocate(tokens, heads, 128 + case.rope_dim)[..., 128:]
        return copy_bits(latent, q[..., : case.latent_dim]), copy_bits(
            rope, q[..., case.latent_dim :]
        )
    return q


def capture_graph(device, function):
    """Returns (replay, result). On a GPU `replay` launches a CUDA graph; on a CPU, `function`.

    `function` returns a tuple of tensors, which each replay overwrites.
    """
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        # Freeing an old graph would invalidate the capture. torch.cuda.graph prevents that with a
        # full garbage collection, which takes longer than most tests.
        gc.disable()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            try:
                result = function()
            finally:
                graph.capture_end()
                gc.enable()
        return graph.replay, result

    result = function()

    def replay():
        for old, new in zip(result, function(), strict=True):
            old.copy_(new)

    return replay, result
