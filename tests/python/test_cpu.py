"""The CPU back end: instruction sets, 16-bit GEMMs, threads and the fixed-size workspace."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.caches import Encoded, encode_rows
from support.cases import FORMATS, WIDTHS, Case, cycle_values, parametrize_cases
from support.checks import assert_same_results
from support.problems import (
    check_decode,
    make_normal,
    make_problem,
    make_random_problem,
    make_random_queries,
)

import mixmla

CPU = torch.device("cpu")

# These run every kernel: (de)quantization of all codes, each register block, masks and merge.
KERNEL_TESTS = (
    "test_cache.py::test_every_finite_16_bit_value_is_encoded",
    "test_cache.py::test_gather_dequantizes_every_code",
    "test_cache.py::test_decode_reads_every_code_in_every_column",
    "test_cache.py::test_nan_is_preserved_and_affects_no_other_row",
    "test_accuracy.py::test_online_softmax_row_max",
    "test_merge.py::test_extreme_lses",
    "test_cpu.py::test_register_block_boundaries",
    "test_cpu.py::Test16BitGemms",
)

TILE = 96
BOUNDARY_LENGTHS = (1, 11, 23, *(TILE + extra for extra in (-1, 0, 1, 4, 17, 43, 65, TILE + 1)))

SMALL_DECODE = """
import torch, mixmla
cache = mixmla.Cache(torch.empty(4096, 576, dtype=torch.bfloat16), "bf16")
q = torch.zeros(1, 16, 576, dtype=torch.bfloat16)
index = mixmla.Ragged(torch.tensor([0, 4096], dtype=torch.int32))
decode = lambda: mixmla.decode(q, cache, index, softmax_scale=1.0)
"""


def run_python(*arguments, **environment):
    """Runs a new process, since a process selects its ISA once and never joins its threads."""
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512", "amx"])
def test_each_instruction_set(isa):
    if "CPU supports" in run_python("-c", SMALL_DECODE + "decode()", MIXMLA_CPU_ISA=isa).stderr:
        pytest.skip(f"this CPU has no {isa}")
    tests = [str(Path(__file__).parent / test) for test in KERNEL_TESTS]
    run = run_python("-m", "pytest", "-q", "-m", "not gpu", *tests, MIXMLA_CPU_ISA=isa)
    assert run.returncode == 0, run.stdout + run.stderr


def test_unknown_instruction_set_is_rejected():
    run = run_python("-c", SMALL_DECODE + "decode()", MIXMLA_CPU_ISA="sse9")
    assert 'ValueError: MIXMLA_CPU_ISA: got "sse9"' in run.stderr
    assert "one of: baseline" in run.stderr


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("heads", [1, 7, 12, 23, 47])
def test_register_block_boundaries(format, heads):
    case = Case(format, lengths=BOUNDARY_LENGTHS, heads=heads, q_lens=2, sinks=True)
    check_decode(case if format == "fp8_block" else case.replace(latent_dim=256, rope_dim=32), CPU)


def check_rows(case, rows, queries, softmax_scale, row_indices=None):
    """Checks one request, by default of all `rows`, whose queries broadcast to 16 heads."""
    __tracebackhide__ = True
    case = case.replace(lengths=(len(rows if row_indices is None else row_indices),))
    queries = queries.expand(1, 16, 576)
    make_problem(
        case, encode_rows(rows, case.format), queries, softmax_scale, row_indices
    ).check_decode()


@parametrize_cases(["bf16", "fp8", "mxfp4"], ["block_table"])
class Test16BitGemms:
    """Inputs that 16-bit arithmetic could get wrong. Requests are longer than a tile."""

    @pytest.mark.parametrize("width", WIDTHS, ids=str)
    def test_every_width(self, case, width):
        check_decode(
            case.replace(lengths=(300,), latent_dim=width[0], rope_dim=width[1], logit_std=5), CPU
        )

    @pytest.mark.parametrize("logit_std", [1, 30])
    @pytest.mark.parametrize("factor", [10, 100, 1000])
    @pytest.mark.parametrize("columns", [[77, 300], slice(512, 576)], ids=["two", "rope"])
    def test_outlier_columns(self, case, columns, factor, logit_std):
        magnitudes = torch.ones(576)
        magnitudes[columns] = factor
        for row_magnitudes, query_magnitudes in (
            (magnitudes, 1 / magnitudes),
            (1 / magnitudes, magnitudes),
            (magnitudes, magnitudes),
        ):
            rows = make_normal((400, 576), CPU) * row_magnitudes
            queries = make_normal((16, 576), CPU, seed=1) * query_magnitudes
            check_rows(
                case, rows, queries, logit_std / float((row_magnitudes * query_magnitudes).norm())
            )

    @pytest.mark.parametrize("exponent", range(8, 15))
    def test_logits_determined_by_a_block_of_small_magnitude(self, case, exponent):
        rows = make_normal((300, 576), CPU)
        rows[:, 64:96] *= 2.0**-exponent
        queries = torch.zeros(16, 576)
        queries[:, 64:96] = make_normal((16, 32), CPU, seed=1)
        check_rows(case, rows, queries, 2.0**exponent / 2)

    def test_tokens_of_very_different_norms(self, case):
        rows = make_normal((400, 576), CPU)
        rows[:, :512] *= (make_normal((400, 1), CPU, seed=1) * 8).clamp(-24, 24).exp2()
        queries = make_normal((16, 576), CPU, seed=2)
        queries[:, :512] = 0
        for logit_std in (0.01, 3, 30):
            check_rows(case, rows, queries, logit_std / 8)

    def test_the_largest_accumulators_do_not_overflow(self, case):
        for magnitude in (1, 1.5, 1.875, 255 / 128):
            for sign in (1, -1):
                rows = torch.full((300, 576), sign * magnitude)
                check_rows(case, rows, torch.full((576,), 255 / 128), 1 / 576)

    @pytest.mark.parametrize("softmax_scale", [0.1, 0.3, 1, 10])
    def test_query_rounding_errors_of_the_same_sign(self, case, softmax_scale):
        queries = torch.full((576,), 0.49 * 2.0**-14)
        queries[[0, 512]] = 1.5
        rows = torch.ones(300, 576)
        rows[::3] = -1
        rows[:, [0, 512]] = 0
        check_rows(case, rows, queries, softmax_scale)

    @pytest.mark.parametrize("peak_position", [0, 40, 130, 299])
    def test_dominant_token_rounding_errors_of_the_same_sign(self, case, peak_position):
        rows = torch.zeros(300, 576)
        rows[:, :512] = 1
        rows[peak_position, 512:514] = 1.5
        rows[peak_position, 544:] = 2.0**-14
        queries = torch.zeros(576)
        queries[512], queries[544:] = 6, 16
        check_rows(case, rows, queries, 1.0)

    def test_improbable_tokens_determine_the_output_after_a_zero_sink_token(self, case):
        """Their rounding errors are negligible in lse, but dominate the error of out."""
        queries = torch.full((576,), 0.49 * 2.0**-14)
        queries[0], queries[512], queries[513:] = 1.5, 2, 0
        rows = torch.ones(300, 576)
        rows[:, 0], rows[:, 512] = 0, -2
        rows[5] = 0
        check_rows(case, rows, queries, 4.0)

    def test_small_probabilities_accumulate_with_a_dominant_token_in_every_tile(self, case):
        """The dominant tokens cancel, and each other has 0.4 / 2^15 of their probability."""
        rows = torch.ones(3, 576)
        rows[1, :512], rows[2, 512] = -1, -1
        row_indices = torch.full((4 * 32 * TILE,), 2)
        row_indices[::TILE] = torch.arange(4 * 32) % 2
        queries = torch.zeros(576)
        queries[512] = math.log(32768 / 0.4) / 2
        check_rows(case, rows, queries, 1.0, row_indices)

    @pytest.mark.parametrize("ulps", [0.25, 0.75, 1.5, 5.5])
    def test_a_small_shared_value_remains_when_the_rest_cancels(self, case, ulps):
        rows = torch.zeros(2, 576)
        rows[0, :8], rows[1, :8] = 1.5, -1.5
        rows[:, 32:80] = ulps * 2.0**-13
        row_indices = (torch.arange(100_000) // 5) % 2
        check_rows(case, rows, torch.zeros(576), 1.0, row_indices)

    def test_every_code_at_every_row_amax(self, case):
        """Each request repeats one row, whose values do not exceed a magnitude."""
        codes = torch.arange(576) % 256
        if case.format == "mxfp4":
            scales = 120 + torch.arange(18) % torch.arange(1, 14)[:, None]
            encoded = Encoded(codes[:288].expand(13, -1).byte().contiguous(), scales.byte())
        else:
            values = (
                codes.masked_fill(codes % 128 == 127, 0).byte().view(torch.float8_e4m3fn).float()
            )
            limits = 448 * 2.0 ** -torch.arange(18.0)[:, None]
            rows = torch.where((values.abs() > limits) | (torch.arange(576) >= 256), limits, values)
            encoded = encode_rows(rows, case.format)
        case = case.replace(lengths=(TILE + 1,) * len(encoded.data))
        row_indices = torch.arange(len(encoded.data)).repeat_interleave(TILE + 1)
        make_problem(
            case, encoded, make_random_queries(case, CPU), 2.0**-12, row_indices
        ).check_decode()

    @pytest.mark.parametrize("column", [3, 570])
    @pytest.mark.parametrize("token", [0, 101, 298])
    def test_nan_in_a_token_affects_only_its_request(self, case, token, column):
        problem = make_random_problem(case.replace(lengths=(299, 200)), CPU)
        out, lse = problem.check_decode()
        page, offset = divmod(int(problem.slots[token]), case.page_size)
        if case.format == "mxfp4":
            problem.cache.scale[page, offset, column // 32] = 0xFF
        else:
            problem.cache.data[page, offset, column] = math.nan
        corrupted = problem.decode()
        assert corrupted[0][0].isnan().all() and corrupted[1][0].isnan().all()
        assert_same_results(
            [part[1:] for part in corrupted], (out[1:], lse[1:]), "the other request"
        )

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    def test_a_non_finite_query_affects_only_its_head(self, case, value):
        problem = make_random_problem(case.replace(lengths=(300,)), CPU)
        expected = problem.compute_reference()
        problem.q[0, 5, 100] = value
        out, lse = problem.decode()
        assert out[0, 5].isnan().all()
        out[0, 5], lse[0, 5] = expected.out[0, 5], expected.lse[0, 5]
        problem.assert_accurate((out, lse), expected)

    def test_invariant_bits_do_not_depend_on_how_queries_are_counted(self, case):
        """The rows of a work tile share one choice of GEMM, and 80 rows make two work tiles."""
        case = case.replace(lengths=(500,), heads=80, batch_invariant=True)
        rows = encode_rows(make_normal((500, 576), CPU), case.format)
        queries = make_random_queries(case, CPU)
        queries[0, 50] *= 1000
        results = [
            make_problem(case.replace(q_lens=q_lens), rows, queries, 1 / 24).check_decode()
            for q_lens in (1, (1,))
        ]
        assert_same_results(*results, "with q_indptr against without")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_thread_count_matches_torch():
    script = """
import os
count = lambda: len(os.listdir("/proc/self/task"))
for threads in (1, 3, 6):
    torch.set_num_threads(threads)
    before = count()
    decode()
    print(count() - before)
"""
    run = run_python("-c", SMALL_DECODE + script, OMP_NUM_THREADS="2")
    assert run.stdout.split() == ["0", "2", "3"], run.stderr


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_workspace_stays_valid_when_the_thread_count_changes(set_threads, batch_invariant):
    case = Case("fp8", lengths=(5, 20000, 0, 700), heads=20, batch_invariant=batch_invariant)
    problem = make_random_problem(case, CPU)
    expected = problem.compute_reference()
    set_threads(1)
    workspace = problem.make_workspace()
    for count in (1, 2, 7, 40):
        set_threads(count)
        problem.assert_accurate(problem.decode(workspace), expected)


def test_invariant_bits_do_not_depend_on_the_thread_count(set_threads):
    lengths = cycle_values((3000, 0, 289, 1), 60)  # several rounds of splits
    problem = make_random_problem(Case(lengths=lengths, heads=4, batch_invariant=True), CPU)
    set_threads(1)
    expected = problem.check_decode()
    set_threads(5)
    assert_same_results(problem.decode(), expected, "5 threads against 1")


def make_repeated_page_call(batch, length, heads):
    """Returns decode's arguments for requests that repeat one page, with equal logits."""
    cache = mixmla.quantize(torch.ones(1, 4096, 576), "bf16")
    table = torch.zeros(batch, math.ceil(length / 4096), dtype=torch.int32)
    index = mixmla.BlockTable(table, torch.full((batch,), length, dtype=torch.int32))
    return torch.zeros(batch, heads, 576, dtype=torch.bfloat16), cache, index


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_workspace_does_not_grow_with_length_or_batch(batch_invariant):
    options = {"softmax_scale": 1.0, "batch_invariant": batch_invariant}
    shapes = [(1, 4096), (1, 40960), (32, 81920), (320, 8192)]
    assert (
        len({mixmla.workspace_bytes(*make_repeated_page_call(*s, 16), **options) for s in shapes})
        == 1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_length():
    def read_peak_kib():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0])

    short, long = make_repeated_page_call(32, 8192, 16), make_repeated_page_call(32, 81920, 16)
    mixmla.decode(*short, softmax_scale=1.0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = read_peak_kib()
    out = mixmla.decode(*long, softmax_scale=1.0)
    assert (out == 1).all()
    assert read_peak_kib() - before < 4096  # one request's scores alone would take 5120


def test_sums_do_not_drift_over_millions_of_tokens(set_threads):
    """One token's probability exceeds a whole tile's by more than an fp32 sum can resolve."""
    set_threads(1)
    length, logit = 1 << 23, -21.0
    q, _, index = make_repeated_page_call(1, length, 1)
    q[..., 512] = 1
    rows = torch.ones(2, 4096, 576)
    rows[..., 512] = logit
    rows[1, 0] = 0
    index.table[0, 0] = 1
    out, lse = mixmla.decode(
        q, mixmla.quantize(rows, "bf16"), index, softmax_scale=1.0, return_lse=True
    )
    tail_mass = (length - 1) * math.exp(logit)
    assert lse.item() == pytest.approx(math.log1p(tail_mass), abs=5e-4)
    assert out[0, 0, 0].item() == pytest.approx(tail_mass / (1 + tail_mass), rel=5e-3)
