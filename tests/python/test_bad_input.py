"""Invalid input raises an error that names the argument, before anything is written."""

import math
from dataclasses import replace

import pytest
import torch

import mixmla
from mixmla import BlockTable, Cache, PageList, Ragged, Shard, TopK, Workspace

PAGES, PAGE_SIZE, BATCH, HEADS = 4, 16, 2, 4
SENTINEL = 7


class ValidArguments:
    """Arguments that every call accepts. Each test replaces one of them."""

    def __init__(self, device):
        self.device = device
        self.data = self.make_ones(PAGES, PAGE_SIZE, 576)
        self.cache = Cache(self.data, "bf16")
        self.fp8 = mixmla.quantize(self.data, "fp8")
        self.mxfp4 = mixmla.quantize(self.data, "mxfp4")
        self.unit_scale = self.make_ones(1, dtype=torch.float32)
        self.q = self.make_ones(BATCH, HEADS, 576)
        self.q8 = self.q.to(torch.float8_e4m3fn)
        self.table = self.make_int32([[0, 1], [2, 3]])
        self.lengths = self.make_int32([20, 5])
        self.out = self.make_ones(BATCH, HEADS, 512) * SENTINEL
        self.rows = self.make_ones(2, 576) * SENTINEL
        self.slots = self.make_int32([3, 40])
        self.outs = self.make_ones(3, BATCH, HEADS, 512)
        self.lses = self.make_ones(3, BATCH, HEADS, dtype=torch.float32)

    def make_ones(self, *shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=self.device)

    def make_int32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def make_misaligned(self, *shape):
        """Returns a tensor that starts one element past an aligned address."""
        return self.make_ones(math.prod(shape) + 1)[1:].view(shape)

    def move_to_other_device(self, tensor):
        return tensor.to("meta" if self.device.type == "cpu" else "cpu")

    def decode(self, **overrides):
        index = BlockTable(
            overrides.pop("table", self.table), overrides.pop("lengths", self.lengths)
        )
        arguments = {"q": self.q, "cache": self.cache, "index": index, "out": self.out}
        return mixmla.decode(**{**arguments, "softmax_scale": 1.0, **overrides})

    def append(self, **overrides):
        mixmla.append(**{"cache": self.cache, "rows": self.rows, "slots": self.slots, **overrides})

    def gather(self, **overrides):
        return mixmla.gather(**{"cache": self.cache, "slots": self.slots, **overrides})

    def merge(self, **overrides):
        return mixmla.merge(**{"outs": self.outs, "lses": self.lses, "out": self.out, **overrides})

    def decode_page_list(self, indptr=(0, 2, 3), pages=(0, 1, 2), last=(4, 5)):
        return self.decode(
            index=PageList(self.make_int32(indptr), self.make_int32(pages), self.make_int32(last))
        )


def with_requires_grad(tensor):
    return tensor.clone().requires_grad_()


def with_stride_2(tensor):
    """Returns the same values with a last stride of 2."""
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def parametrize_messages(table):
    """Parametrizes over `table`, which maps a message prefix to the call that raises it."""
    return pytest.mark.parametrize(("message", "call"), table.items(), ids=list(table))


def assert_raises(device, error, message, call):
    valid = ValidArguments(device)
    with pytest.raises(error) as raised:
        call(valid)
    assert str(raised.value).startswith(message)
    assert ", expected " in str(raised.value)
    assert (valid.out == SENTINEL).all()
    assert (valid.data == 1).all()


def test_the_valid_arguments_are_accepted(device):
    valid = ValidArguments(device)
    assert (valid.decode() == 1).all()
    assert (valid.decode_page_list() == 1).all()
    assert (valid.merge()[0] == 1).all()
    valid.append()
    assert (valid.gather() == SENTINEL).all()


@parametrize_messages(
    {
        "q: got dtype float32, expected bfloat16": lambda v: v.decode(q=v.q.float()),
        "q: got dtype float16, expected bfloat16, like": lambda v: v.decode(q=v.q.half()),
        "q: got dtype float64": lambda v: v.decode(q=v.q.double(), cache=v.fp8),
        "q: got dtype float8_e4m3fn, expected bf": lambda v: v.decode(q=v.q8, q_scale=v.unit_scale),
        "q: got dtype float8_e5m2": lambda v: v.decode(q=v.q.to(torch.float8_e5m2), cache=v.fp8),
        "q: got NoneType": lambda v: v.decode(q=None),
        "q: got tuple": lambda v: v.decode(q=(v.q, v.q, v.q)),
        "q (rope): got dtype": lambda v: v.decode(q=(v.q[..., :512], v.q[..., 512:].half())),
        "q_scale: got float": lambda v: v.decode(q=v.q8, cache=v.fp8, q_scale=0.5),
        "q_scale: got dtype": lambda v: v.decode(q=v.q8, cache=v.fp8, q_scale=v.unit_scale.half()),
        "q_indptr: got dtype int64": lambda v: v.decode(q_indptr=v.make_int32([0, 1, 2]).long()),
        "cache: got Tensor": lambda v: v.decode(cache=v.data),
        "index: got Tensor": lambda v: v.decode(index=v.table),
        "table: got dtype int64, expected int32": lambda v: v.decode(table=v.table.long()),
        "lengths: got dtype int64, expected int32": lambda v: v.decode(lengths=v.lengths.long()),
        "lengths: got a list": lambda v: v.decode(lengths=[20, 5]),
        "kv_indptr: got dtype int64": lambda v: v.decode(
            index=Ragged(v.make_int32([0, 1, 2]).long())
        ),
        "slots: got dtype int64, expected int32": lambda v: v.decode(index=TopK(v.table.long())),
        "softmax_scale: got a tensor": lambda v: v.decode(softmax_scale=v.unit_scale),
        "softmax_scale: got None": lambda v: v.decode(softmax_scale=None),
        "sinks: got dtype bfloat16": lambda v: v.decode(sinks=v.make_ones(HEADS)),
        "shard: got tuple": lambda v: v.decode(shard=(0, 2, v.lengths)),
        "out: got dtype float16, expected bfloat16": lambda v: v.decode(out=v.out.half()),
        "workspace: got Tensor": lambda v: v.decode(workspace=v.make_ones(8, dtype=torch.uint8)),
        "workspace: got dtype bfloat16": lambda v: Workspace.from_tensor(v.make_ones(1 << 20)),
        "cache.data: got dtype bfloat16, expected float8": lambda v: Cache(
            v.data, "fp8", v.unit_scale
        ),
        "cache.data: got dtype float8_e4m3fnuz": lambda v: replace(
            v.fp8, data=v.fp8.data.view(torch.float8_e4m3fnuz)
        ),
        "cache.data: got layout": lambda v: Cache(v.data.to_sparse(), "bf16"),
        "cache.scale: got float": lambda v: replace(v.fp8, scale=0.5),
        "cache.scale: got dtype float32": lambda v: replace(v.mxfp4, scale=v.mxfp4.scale.float()),
        "rows: got dtype float64": lambda v: v.append(rows=v.rows.double()),
        "rows: got dtype int32": lambda v: mixmla.quantize(v.rows.int(), "fp8"),
        "rows: got list": lambda v: mixmla.quantize([1.0], "fp8"),
        "slots: got dtype int16": lambda v: v.append(slots=v.slots.short()),
        "slots: got list": lambda v: v.gather(slots=[1]),
        "dtype: got torch.float64": lambda v: v.gather(dtype=torch.float64),
        "outs: got list": lambda v: v.merge(outs=list(v.outs)),
        "outs: got dtype float64": lambda v: v.merge(outs=v.outs.double()),
        "lses: got dtype bfloat16": lambda v: v.merge(lses=v.lses.bfloat16()),
    }
)
def test_a_wrong_type_is_rejected(device, message, call):
    assert_raises(device, TypeError, message, call)


@parametrize_messages(
    {
        "q: got shape [2, 4, 512], expected [tokens, heads, 576]": lambda v: v.decode(
            q=v.q[..., :512]
        ),
        "q: got shape [4, 576]": lambda v: v.decode(q=v.q[0], out=None, return_lse=True),
        "q: got shape [2, 1, 4, 576]": lambda v: v.decode(q=v.q[:, None]),
        "q: got 3 tokens for the index's 2 requests": lambda v: v.decode(
            q=v.make_ones(3, HEADS, 576)
        ),
        "q: got 0 heads": lambda v: v.decode(q=v.q[:, :0]),
        "q (rope): got shape [2, 4, 32]": lambda v: v.decode(q=(v.q[..., :512], v.q[..., :32])),
        "q_indptr: got shape [2], expected [3]": lambda v: v.decode(q_indptr=v.make_int32([0, 2])),
        "table: got shape [4]": lambda v: v.decode(table=v.table.flatten()),
        "lengths: got shape [1], expected [2]": lambda v: v.decode(lengths=v.lengths[:1]),
        "kv_indptr: got shape [0]": lambda v: v.decode(index=Ragged(v.make_int32([]))),
        "last_page_len: got shape [1]": lambda v: v.decode_page_list(last=[4]),
        "slots: got shape [1, 2], expected [2, k]": lambda v: v.decode(index=TopK(v.table[:1])),
        "sinks: got shape [1], expected [4]": lambda v: v.decode(sinks=v.unit_scale),
        "shard.global_lengths: got shape": lambda v: v.decode(shard=Shard(0, 2, v.lengths[:1])),
        "out: got shape [1, 4, 512], expected [2, 4, 512]": lambda v: v.decode(out=v.out[:1]),
        "cache.data: got shape [576]": lambda v: Cache(v.data[0, 0], "bf16"),
        "cache.data: got shape [4, 8, 2, 576]": lambda v: Cache(v.data.view(4, 8, 2, 576), "bf16"),
        "cache.data: got rows of 544 elements": lambda v: Cache(v.data[..., :544], "bf16"),
        "cache.data: got rows of 576 elements with latent_dim=256": lambda v: replace(
            v.cache, latent_dim=256
        ),
        "cache.scale: got shape [2], expected one": lambda v: replace(
            v.fp8, scale=v.unit_scale.repeat(2)
        ),
        "cache.scale: got shape [4, 16, 17]": lambda v: replace(
            v.mxfp4, scale=v.mxfp4.scale[..., :17]
        ),
        "cache.scale: got shape [63, 18]": lambda v: replace(
            v.mxfp4, scale=v.mxfp4.scale.view(64, 18)[:63]
        ),
        "rows: got shape [1, 576], expected [2, 576]": lambda v: v.append(rows=v.rows[:1]),
        "rows: got shape [2, 512], expected [2, 576]": lambda v: v.append(rows=v.rows[:, :512]),
        "rows: got shape [576]": lambda v: mixmla.quantize(v.rows[0], "fp8"),
        "slots: got shape [2, 2]": lambda v: v.gather(slots=v.table),
        "latent_dim+rope_dim: got 512+32": lambda v: mixmla.quantize(v.rows[:, :544], "mxfp4"),
        "latent_dim+rope_dim: got 512+0, expected 512+64 for fp8_block": lambda v: Cache.empty(
            1, 1, "fp8_block", rope_dim=0
        ),
        "outs: got shape [2, 4, 512]": lambda v: v.merge(outs=v.outs[0]),
        "outs: got shape [3, 2, 4, 12]": lambda v: v.merge(outs=v.outs[..., :12]),
        "outs: got 0 parts": lambda v: v.merge(outs=v.outs[:0], lses=v.lses[:0]),
        "lses: got shape [2, 2, 4], expected [3, 2, 4]": lambda v: v.merge(lses=v.lses[:2]),
    }
)
def test_a_wrong_shape_is_rejected(device, message, call):
    assert_raises(device, ValueError, message, call)


@parametrize_messages(
    {
        "q: got strides": lambda v: v.decode(q=with_stride_2(v.q)),
        "table: got strides": lambda v: v.decode(table=v.table.T),
        "lengths: got strides [2]": lambda v: v.decode(lengths=with_stride_2(v.lengths)),
        "slots: got strides [2]": lambda v: v.append(slots=with_stride_2(v.slots)),
        "rows: got strides": lambda v: v.append(rows=with_stride_2(v.rows)),
        "cache.data: got an address": lambda v: Cache(v.make_misaligned(8, 576), "bf16"),
        "cache.data: got a stride of 1154 bytes": lambda v: Cache(
            v.make_ones(8, 577)[:, :576], "bf16"
        ),
        "out: got an address": lambda v: v.decode(out=v.make_misaligned(BATCH, HEADS, 512)),
        "outs: got an address": lambda v: v.merge(outs=v.make_misaligned(3, BATCH, HEADS, 512)),
        "out: got strides [0, 512, 1]": lambda v: v.decode(out=v.out[:1].expand(BATCH, -1, -1)),
        "out: got memory that overlaps q": lambda v: v.decode(out=v.q[..., 64:]),
        "out: got memory that overlaps cache.data": lambda v: v.decode(out=v.data[:2, :4, :512]),
        "out: got memory that overlaps outs": lambda v: v.merge(out=v.outs[1]),
        "cache.data: got memory that overlaps rows": lambda v: v.append(rows=v.data[0, :2]),
        "cache.data: got strides [0, 576, 1]": lambda v: v.append(
            cache=Cache(v.data[:1].expand(PAGES, -1, -1), "bf16")
        ),
    }
)
def test_a_wrong_layout_is_rejected(device, message, call):
    assert_raises(device, ValueError, message, call)


@parametrize_messages(
    {
        'format: got "int4", expected bf16, fp16': lambda v: Cache(v.data, "int4"),
        'format: got "fp4"': lambda v: mixmla.quantize(v.rows, "fp4"),
        "cache.scale: got None, expected one float32": lambda v: replace(v.fp8, scale=None),
        "cache.scale: got None, expected a tensor": lambda v: replace(v.mxfp4, scale=None),
        "cache.scale: got None": lambda v: Cache.empty(1, 1, "fp8", device=v.device),
        "cache.scale: got a tensor, expected None for bf16": lambda v: Cache(
            v.data, "bf16", v.unit_scale
        ),
        "scale: got 1.0, expected None": lambda v: Cache.empty(1, 1, "mxfp4", scale=1.0),
        "scale: got 0": lambda v: Cache.empty(1, 1, "fp8", scale=0),
        "q_scale: got None": lambda v: v.decode(q=v.q8, cache=v.fp8),
        "q_scale: got a tensor, expected None": lambda v: v.decode(q_scale=v.unit_scale),
        "last_page_len: got None": lambda v: v.decode(
            index=PageList(v.make_int32([0, 1, 2]), v.slots)
        ),
        "softmax_scale: got nan": lambda v: v.decode(softmax_scale=math.nan),
        "softmax_scale: got 0": lambda v: v.decode(softmax_scale=0),
        "max_q_len: got -1": lambda v: v.decode(max_q_len=-1),
        "shard.rank: got 2, expected 0 to 1": lambda v: v.decode(shard=Shard(2, 2, v.lengths)),
        "shard.ranks: got 0": lambda v: v.decode(shard=Shard(0, 0, v.lengths)),
        "page_size: got 0": lambda v: Cache.empty(1, 0, "bf16"),
        "nbytes: got -1": lambda v: Workspace(v.device, -1),
    }
)
def test_a_missing_unexpected_or_invalid_argument_is_rejected(device, message, call):
    assert_raises(device, ValueError, message, call)


@parametrize_messages(
    {
        "q: got 1025 heads, expected 1 to 1024": lambda v: v.decode(
            q=v.q[:, :1].expand(-1, 1025, -1)
        ),
        "q: got 4194305 tokens": lambda v: v.decode(q=v.q[:1].expand(2**22 + 1, -1, -1)),
        "q: got 268435456 tokens x": lambda v: v.decode(q=v.q[:1, :1].expand(2**21, 128, -1)),
        "table: got 4194305 requests": lambda v: v.decode(table=v.table[:1].expand(2**22 + 1, -1)),
        "cache.data: got 2147483648 slots": lambda v: Cache(
            v.data[0].expand(2**27, -1, -1), "bf16"
        ),
        "cache.data: got 16777217 slots in a page": lambda v: Cache(
            v.data[:1, :1].expand(-1, 2**24 + 1, -1), "bf16"
        ),
    }
)
def test_a_size_over_the_limit_is_rejected(device, message, call):
    assert_raises(device, ValueError, message, call)


TENSOR_ARGUMENTS = {
    "q": lambda v, corrupt: v.decode(q=corrupt(v.q)),
    "q (rope)": lambda v, corrupt: v.decode(q=(v.q[..., :512], corrupt(v.q[..., 512:]))),
    "q_scale": lambda v, corrupt: v.decode(q=v.q8, cache=v.fp8, q_scale=corrupt(v.unit_scale)),
    "sinks": lambda v, corrupt: v.decode(sinks=corrupt(v.unit_scale.repeat(HEADS))),
    "out": lambda v, corrupt: v.decode(out=corrupt(v.out)),
    "cache.scale": lambda v, corrupt: replace(v.fp8, scale=corrupt(v.unit_scale)),
    "rows": lambda v, corrupt: v.append(rows=corrupt(v.rows)),
    "lses": lambda v, corrupt: v.merge(lses=corrupt(v.lses)),
}


@parametrize_messages(
    {
        **TENSOR_ARGUMENTS,
        "table": lambda v, corrupt: v.decode(table=corrupt(v.table)),
        "q_indptr": lambda v, corrupt: v.decode(q_indptr=corrupt(v.make_int32([0, 1, 2]))),
        "slots": lambda v, corrupt: v.gather(slots=corrupt(v.slots)),
    }
)
def test_a_tensor_on_another_device_is_rejected(device, message, call):
    assert_raises(
        device, ValueError, f"{message}: got device", lambda v: call(v, v.move_to_other_device)
    )


@parametrize_messages(
    {**TENSOR_ARGUMENTS, "cache.data": lambda v, corrupt: Cache(corrupt(v.data), "bf16")}
)
def test_a_tensor_that_requires_grad_is_rejected_unless_grad_is_off(device, message, call):
    message += ": got a tensor that requires grad"
    assert_raises(device, ValueError, message, lambda v: call(v, with_requires_grad))
    with torch.no_grad():
        call(ValidArguments(device), with_requires_grad)


@parametrize_messages(
    {
        "kv_indptr: got 3 after 5 at [2]": lambda v: v.decode(
            index=Ragged(v.make_int32([0, 5, 3]))
        ),
        "kv_indptr: got 65 at [2]": lambda v: v.decode(index=Ragged(v.make_int32([0, 5, 65]))),
        "kv_indptr: got -1 at [0]": lambda v: v.decode(index=Ragged(v.make_int32([-1, 5, 9]))),
        "lengths: got 33 at [0], expected 0 to 32": lambda v: v.decode(
            lengths=v.make_int32([33, 5])
        ),
        "lengths: got -1 at [1]": lambda v: v.decode(lengths=v.make_int32([5, -1])),
        "table: got 4 at [0, 1], expected 0 to 3": lambda v: v.decode(
            table=v.make_int32([[0, 4], [2, 3]])
        ),
        "table: got -1 at [1, 0]": lambda v: v.decode(table=v.make_int32([[0, 1], [-1, 3]])),
        "indptr: got 1 after 2": lambda v: v.decode_page_list(indptr=[0, 2, 1]),
        "indptr: got 4 at [2], expected 0 to 3": lambda v: v.decode_page_list(indptr=[0, 2, 4]),
        "pages: got 9 at [2]": lambda v: v.decode_page_list(pages=[0, 1, 9]),
        "last_page_len: got 17 at [1]": lambda v: v.decode_page_list(last=[4, 17]),
        "slots: got 64 at [1, 0]": lambda v: v.decode(index=TopK(v.make_int32([[0], [64]]))),
        "slots: got -2 at [1]": lambda v: v.append(slots=v.make_int32([3, -2])),
        "slots: got 4294967296 at [0]": lambda v: v.gather(slots=torch.tensor([2**32])),
        "q_indptr: got 1 at [0], expected 0": lambda v: v.decode(q_indptr=v.make_int32([1, 1, 2])),
        "q_indptr: got 1 after 2": lambda v: v.decode(q_indptr=v.make_int32([0, 2, 1])),
        "q_indptr: got 3 at [2], expected 0 to 2": lambda v: v.decode(
            q_indptr=v.make_int32([0, 1, 3])
        ),
        "shard.global_lengths: got -20": lambda v: v.decode(shard=Shard(0, 2, -v.lengths)),
    }
)
def test_the_cpu_rejects_index_values_out_of_range(message, call):
    assert_raises(torch.device("cpu"), ValueError, message, call)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_workspace_one_byte_short_is_rejected(device, batch_invariant):
    valid = ValidArguments(device)
    index = BlockTable(valid.table, valid.lengths)
    nbytes = mixmla.workspace_bytes(valid.q, valid.cache, index, batch_invariant=batch_invariant)

    def decode(valid, nbytes):
        return valid.decode(workspace=Workspace(device, nbytes), batch_invariant=batch_invariant)

    message = f"workspace: got {nbytes - 1} bytes, expected at least {nbytes}"
    assert_raises(device, ValueError, message, lambda v: decode(v, nbytes - 1))
    assert (decode(valid, nbytes) == 1).all()


@parametrize_messages(
    {
        "workspace: got device cpu": lambda v: v.decode(workspace=Workspace("cpu")),
        "workspace: got an address": lambda v: Workspace.from_tensor(
            v.make_ones(1 << 20, dtype=torch.uint8)[16:]
        ),
        "workspace: got 8 bytes": lambda v: Workspace(v.device, 8),
    }
)
def test_a_gpu_rejects_a_workspace_that_it_cannot_use(gpu, message, call):
    assert_raises(gpu, ValueError, message, call)


def test_interleaved_disjoint_views_do_not_overlap(device):
    valid = ValidArguments(device)
    buffer = valid.make_ones(BATCH, HEADS, 576 + 512) * SENTINEL
    valid.decode(q=buffer[..., :576], out=buffer[..., 576:])
    assert (buffer[..., :576] == SENTINEL).all()
    assert (buffer[..., 576:] == 1).all()

    pool = valid.make_ones(8, 2, 576)
    pool[:, 1] = SENTINEL
    valid.append(cache=Cache(pool[:, 0], "bf16"), rows=pool[:, 1], slots=valid.make_int32(range(8)))
    assert (pool == SENTINEL).all()


def test_the_stride_of_a_dimension_of_size_one_does_not_matter(device):
    valid = ValidArguments(device)
    cache = Cache(valid.data.as_strided((1, PAGE_SIZE, 1, 576), (3, 576, 5, 1)), "bf16")
    out = valid.decode(
        q=valid.q.as_strided((1, 1, 576), (7, 3, 1)),
        cache=cache,
        table=valid.table.as_strided((1, 1), (9, 9)),
        lengths=valid.make_int32([5]).as_strided((1,), (3,)),
        out=valid.out.as_strided((1, 1, 512), (1, 3, 1)),
    )
    assert (out == 1).all()


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8", "mxfp4", "fp8_block"])
def test_empty_inputs_give_empty_outputs(device, format):
    valid = ValidArguments(device)
    cache = mixmla.quantize(valid.data[:0], format)
    q = valid.q[:0].to(torch.float16 if format == "fp16" else torch.bfloat16)
    out, lse = valid.decode(
        q=q, cache=cache, index=Ragged(valid.make_int32([0])), out=None, return_lse=True
    )
    valid.append(cache=cache, rows=valid.rows[:0], slots=valid.slots[:0])
    assert valid.gather(cache=cache, slots=valid.slots[:0]).shape == (0, 576)
    assert mixmla.merge(out[None], lse[None])[0].shape == (0, HEADS, 512)
    assert format != "fp8" or cache.scale.item() == 1
