"""`mixmla bench`, through its command line. No test asserts on a measured time."""

import json
import math
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import mixmla
from mixmla.__main__ import main
from mixmla._formats import FORMATS
from mixmla.bench import inputs, operations, peers, roofline, text, timing
from mixmla.bench.case import Case
from mixmla.bench.report import Measurement, Report, Table
from mixmla.bench.suites import SUITES, DecodeSpec

CPU = torch.device("cpu")
DATA_DIRECTORY = Path(__file__).parent / "data"


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(inputs, "ROTATION_BYTES", 400_000)
    monkeypatch.setattr(inputs, "DISTINCT_ROWS", 1021)
    monkeypatch.setattr(roofline, "MATRIX_SIZE", 32)
    monkeypatch.setattr(timing, "WALL_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(operations, "ROWS", {"cpu": 1024, "cuda": 1024})


@pytest.fixture
def bench(tmp_path):
    """Runs a command line, and returns its status and the first table's measurements."""

    def run(arguments, device="cpu"):
        path = tmp_path / "run.json"
        status = main(["bench", "--device", str(device), "--json", str(path), *arguments.split()])
        return status, Report.load(path).tables[0].measurements

    return run


def write_submission(tmp_path, body):
    path = tmp_path / "entry.py"
    header = "from task import input_t, output_t\ndef custom_kernel(data: input_t) -> output_t:\n"
    path.write_text(header + textwrap.indent(textwrap.dedent(body), "    "))
    return path


def make_example_table():
    def make_row(shape, contender, format, time_us):
        return Measurement(shape, contender, format, time_us, 6000, floor_us=1.0, error=0.002)

    rows = [
        *(make_row("a", "mixmla", "mxfp4", 2.0), make_row("b", "mixmla", "mxfp4", 8.0)),
        *(make_row("a", "One", "fp8", 4.0), make_row("b", "One", "fp8", 100.0)),
        *(make_row("a", "Two", "fp8", 9.0), make_row("b", "Two", "fp8", 64.0)),
    ]
    return Table("example", "16 heads", "synthetic", measurements=rows)


def test_every_format_and_pytorch_are_timed_and_checked(bench, device, capsys):
    status, rows = bench(f"--shapes 2x130 --peers pytorch --formats {' '.join(FORMATS)}", device)
    assert status == 0
    assert [row.series_key for row in rows] == [
        *(("mixmla", f) for f in FORMATS),
        ("PyTorch", "bf16"),
    ]
    assert [row.nbytes for row in rows] == [260 * n for n in (1152, 1152, 576, 306, 656, 1152)]
    assert all(row.flops == 260 * 34816 and row.time_us and row.error < 0.01 for row in rows)
    assert all(row.floor_us for row in rows[:-1])
    assert 0.05 < rows[3].error_vs_bf16 < 0.3
    printed = capsys.readouterr()
    assert "mixmla mxfp4" in printed.out
    assert "[1/1" in printed.err


@pytest.mark.parametrize(
    "options",
    [
        "--index ragged",
        "--index page_list --page-size 1 48",
        "--contiguous --batch-invariant",
        "--heads 5 --query-tokens 3",
        "--width 512+0 256+32",
        "--top-k 40 --query-tokens 2",
        "--interface gpumode",
        "--interface flash_mla --query-tokens 2",
        "--interface flash_mla --formats bf16 fp16 fp8_block --index ragged",
        "--interface flash_mla --formats fp8_block --top-k 40",
        "--interface no_workspace",
    ],
)
def test_mixmla_and_pytorch_agree_with_the_reference(bench, device, options):
    status, rows = bench(f"--shapes 3x100 --formats fp8 --peers pytorch {options}", device)
    assert status == 0
    assert {row.contender for row in rows} == {"mixmla", "PyTorch"}
    assert all(row.failure is None and row.error < 0.01 for row in rows)


@pytest.mark.gpu
@pytest.mark.parametrize("name", timing.GPU_TIMERS)
def test_each_gpu_timer_returns_the_result_that_is_checked(bench, name):
    status, rows = bench(f"--shapes 2x130 --peers none --timing {name}", "cuda")
    assert status == 0
    assert [row.error < 0.005 for row in rows] == [True] * 3


def test_the_report_states_the_version_of_mixmla(bench, tmp_path, capsys):
    bench("--shapes 1x64 --formats bf16 --peers none")
    assert Report.load(tmp_path / "run.json").versions["mixmla"] == mixmla.__version__
    assert f"mixmla {mixmla.__version__}" in capsys.readouterr().out.splitlines()[0]


def test_a_format_is_measured_only_at_the_widths_that_it_supports(bench):
    status, rows = bench("--suite widths --shapes 1x64 --formats mxfp4 fp8_block")
    assert status == 0
    assert [(row.format, row.nbytes // 64) for row in rows] == [
        ("mxfp4", 306),
        ("fp8_block", 656),
        ("mxfp4", 272),
        ("mxfp4", 170),
        ("mxfp4", 153),
    ]


@pytest.mark.parametrize(
    ("format", "peer_format"),
    [("bf16", "bf16"), ("fp16", "bf16"), ("fp8", "fp8"), ("fp8_block", "fp8"), ("mxfp4", "fp8")],
)
def test_a_format_is_compared_with_peers_of_the_nearest_format(format, peer_format):
    table = make_example_table()
    table.measurements.append(Measurement("a", "Three", "bf16", 9.0))
    assert {key[1] for key in table.get_comparable_peers(format)} == {peer_format}


def test_option_lists_form_a_cartesian_product(bench):
    _, rows = bench("--batch 1 2 --length 1K --heads 4 8 --formats fp8 --peers none")
    shapes = ["1x1K, 4 heads", "1x1K, 8 heads", "2x1K, 4 heads", "2x1K, 8 heads"]
    assert [row.shape for row in rows] == shapes


def test_a_baseline_is_measured_and_the_thread_count_is_restored(bench):
    previous_count = torch.get_num_threads()
    status, rows = bench("--suite threads --shapes 1x200 --formats bf16")
    assert status == 0
    assert rows[0].baseline_us
    assert torch.get_num_threads() == previous_count


@pytest.mark.parametrize("corrupt", [torch.zeros_like, lambda out: out * math.nan, lambda _: 1 / 0])
def test_a_mixmla_failure_sets_the_exit_status_without_stopping_the_run(
    bench, monkeypatch, capsys, corrupt
):
    decode = mixmla.decode
    monkeypatch.setattr(mixmla, "decode", lambda *args, **kwargs: corrupt(decode(*args, **kwargs)))
    status, (mixmla_row, pytorch) = bench("--shapes 1x100 --formats bf16")
    assert status == 1
    assert mixmla_row.failure
    assert pytorch.failure is None
    assert "FAILED mixmla bf16 1x100" in capsys.readouterr().out


def test_operations_count_every_pass(bench, device):
    status, rows = bench("--suite operations --formats fp8", device)
    assert status == 0
    assert {row.shape: row.nbytes // 1024 for row in rows} == {
        "quantize": 2 * 1152 + 576,
        "append": 1152 + 576,
        "gather": 576 + 1152,
        "merge of 2": 1028 * 3 // 2,
        "merge of 8": 1028 * 9 // 8,
    }


def test_a_submission_is_checked_against_the_format_that_it_read(bench, tmp_path):
    body = """
        q, kv_data, _, _, config = data
        codes, scale = kv_data["fp8"]
        keys = (codes.float() * scale).view(config["batch_size"], config["kv_seq_len"], -1)
        probs = (q.float() @ keys.mT * config["sm_scale"]).softmax(-1)
        return (probs @ keys[..., : config["v_head_dim"]]).bfloat16()
    """
    _, rows = bench(f"--shapes 2x100 --peers none --submission {write_submission(tmp_path, body)}")
    assert rows[-1].series_key == ("entry.py", "fp8")
    assert rows[-1].error < 0.005


def test_a_submission_runs_on_the_aiter_drop_in(bench, device, tmp_path):
    body = """
        import torch
        from aiter.mla import mla_decode_fwd
        from utils import make_match_reference

        q, kv_data, qo_indptr, kv_indptr, config = data
        keys, out = kv_data["bf16"].unsqueeze(1), q.new_empty(len(q), 16, 512)
        slots = torch.arange(len(keys), dtype=torch.int32, device=q.device)
        mla_decode_fwd(q, keys, out, qo_indptr, kv_indptr, slots, None, 1)
        if not q.is_cuda:  # The comparison would synchronize.
            check = make_match_reference(lambda _: out, rtol=0.05, atol=0.05)
            assert [check(data, each)[0] for each in (out + 0.01, out + 1)] == [True, False]
        return out
    """
    path = write_submission(tmp_path, body)
    _, rows = bench(f"--shapes 2x100 --formats bf16 --peers none --submission {path}", device)
    assert (rows[-1].series_key, rows[-1].failure) == (("entry.py", "bf16"), None)
    assert rows[-1].error < 0.005


def test_a_submission_that_returns_zeros_is_not_ranked(bench, tmp_path, capsys):
    path = write_submission(tmp_path, "return data[0][..., :512] * 0")
    status, rows = bench(f"--shapes 2x100 --peers none --submission {path}")
    assert status == 0
    assert "wrong result" in rows[-1].failure
    assert "x\n" not in capsys.readouterr().out


@pytest.mark.parametrize("format", FORMATS)
def test_copies_are_disjoint_and_fill_the_rotation(format):
    case = Case((70, 5))
    copies = inputs.count_copies(case.get_nbytes(format))
    caches = inputs.Inputs(case, inputs.CachePools(CPU)).get_caches(format, copies)
    assert len(caches) * case.get_nbytes(format) >= inputs.ROTATION_BYTES
    starts = torch.tensor([cache.data.data_ptr() for cache in caches])
    assert starts.diff().min() >= caches[0].data.nbytes


def test_pages_are_shuffled_and_each_is_used_once():
    pages = inputs.Inputs(Case((640, 1280)), inputs.CachePools(CPU)).pages.tolist()
    assert pages != sorted(pages) == list(range(30))


def test_top_k_selects_distinct_tokens_of_each_request():
    case = Case((64, 192), query_tokens=2, top_k=50, shuffled=False)
    slots = inputs.Inputs(case, inputs.CachePools(CPU)).top_k_slots
    assert [len(row.unique()) for row in slots] == [50] * 4
    assert slots[:2].max() < 64 <= slots[2:].min()


def test_the_shapes_of_each_table_have_distinct_names():
    specs = [spec for suite in SUITES.values() for spec in suite.tables]
    for spec in specs:
        if isinstance(spec, DecodeSpec):
            assert len({tuple(case.get_labels()) for case in spec.cases}) == len(spec.cases)


@pytest.mark.parametrize("index", ["ragged", "block_table"])
def test_the_aiter_peer_passes_arguments_that_the_drop_in_accepts(bench, monkeypatch, index):
    implementations = peers.make_aiter_implementations("mixmla.compat.aiter")
    monkeypatch.setattr(peers, "load_peer", lambda name, device: implementations)
    status, rows = bench(f"--shapes 3x100 --index {index} --formats bf16 fp8 --peers aiter")
    peer_rows = [row for row in rows if row.contender == "AITER"]
    assert status == 0 and [row.format for row in peer_rows] == ["bf16", "fp8"]
    assert all(row.error < 0.05 for row in peer_rows), peer_rows


def test_means_are_geometric_and_the_best_peer_is_taken_shape_by_shape():
    line = next(
        line for line in text.render_table(make_example_table()).splitlines() if "geomean" in line
    )
    assert line.split() == [
        "geomean",
        "4.0",
        "2",
        "1.0",
        "4.00",
        "0.20%",
        "4.00x",
        "5.00x",
        "6.00x",
    ]


def test_a_failed_shape_leaves_no_mean():
    table = make_example_table()
    table.measurements[1].failure = "wrong result"
    line = next(line for line in text.render_table(table).splitlines() if "geomean" in line)
    assert line.split()[1] == "-"


def test_a_saved_report_is_printed_and_plotted(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    json_path, plot_path = tmp_path / "run.json", tmp_path / "run.svg"
    Report("a device", {}, [make_example_table()]).save(json_path)
    assert json.loads(json_path.read_text())["tables"][0]["measurements"][0]["time_us"] == 2.0
    assert main(["bench", "--load", str(json_path), "--plot", str(plot_path)]) == 0
    assert text.render_table(make_example_table()) in capsys.readouterr().out
    assert "4.0 µs, error 0.2%" in plot_path.read_text(encoding="utf-8")


def test_a_report_saved_by_the_first_release_loads(tmp_path, capsys):
    released, saved = DATA_DIRECTORY / "report_0.1.0.json", tmp_path / "run.json"
    assert main(["bench", "--load", str(released), "--json", str(saved)]) == 0
    assert capsys.readouterr().out == released.with_suffix(".txt").read_text()
    assert json.loads(saved.read_text()) == json.loads(released.read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shapes 4by8", "batch x length"),
        ("--batch 0", "a count"),
        ("--heads 129", "expected at most 128"),
        ("--shapes 1x10 --top-k 11", "--top-k: got 11, expected at most the length, 10"),
        ("--timing graph", "'graph' timing requires a GPU"),
        ("--suite host", "'host' timing requires a GPU"),
        ("--device cuda:99", "GPUs"),
        ("--peers flashinfer", "Hopper"),
        ("--peers aiter", "AMD"),
        ("--submission absent.py", "absent.py"),
        ("--load absent.json", "absent.json"),
        ("--json absent/run.json", "existing directory"),
        ("--plot run.txt", ".png"),
    ],
)
def test_an_invalid_command_line_is_rejected_before_measuring(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["bench", "--device", "cpu", *arguments.split()]))
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""


def test_the_module_runs_and_lists_its_suites():
    command = [sys.executable, "-m", "mixmla", "bench", "--help"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"\n  {name} " in printed for name in SUITES)
