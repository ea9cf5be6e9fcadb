"""`sdfast attention`, against the block written out in NumPy."""

import numpy as np
import pytest
from typer.testing import CliRunner

from sdfast.cli.main import app

DIM, HEADS, DIM_HEAD, TOKENS = 24, 2, 40, 37
INNER = HEADS * DIM_HEAD


def draw(source_width=DIM):
    shapes = {
        "input": (TOKENS, DIM),
        "query": (INNER, DIM),
        "key": (INNER, source_width),
        "value": (INNER, source_width),
        "out_w": (DIM, INNER),
        "out_b": (DIM,),
    }
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}


def by_definition(arrays, context=None):
    x, query, key, value, out_w, out_b = (array.astype("f8") for array in arrays.values())
    source, heads = x if context is None else context, []
    for rows in np.arange(INNER).reshape(HEADS, -1):
        weights = np.exp((x @ query[rows].T) @ (source @ key[rows].T).T / np.sqrt(DIM_HEAD))
        heads.append(weights / weights.sum(1, keepdims=True) @ source @ value[rows].T)
    return np.hstack(heads) @ out_w.T + out_b


@pytest.fixture
def attend(tmp_path, monkeypatch):
    """Saves the arrays, or bytes as they are, and runs the command on them."""
    monkeypatch.chdir(tmp_path)

    def run(arrays, *options, suffix=".npy"):
        for name, content in arrays.items():
            path = tmp_path / (name + suffix)
            if isinstance(content, np.ndarray) and suffix == ".npy":
                np.save(path, content)
            elif content is not None:
                path.write_bytes(bytes(content))
        files = [name + suffix for name in [*arrays, "output"]]
        sizes = map(str, [DIM, HEADS, DIM_HEAD, TOKENS])
        return CliRunner().invoke(app, ["attention", "--rounds=1", *files, *sizes, *options])

    return run


def assert_wrote(run, expected, tolerance=1e-5):
    assert run.exit_code == 0, run.output
    output = np.load("output.npy")
    assert output.dtype == np.float32
    np.testing.assert_allclose(output, expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(("kernel", "name"), [("0", "torch"), ("1", "opencl"), ("OpenCL", "opencl")])
def test_self_attention(attend, kernel, name, request):
    if name == "opencl":
        request.getfixturevalue("opencl")
    run = attend(draw(), kernel, "--dtype=fp32")
    assert_wrote(run, by_definition(draw()))
    ours = next(line for line in run.stdout.splitlines() if line.startswith(f"sdfast on {name}"))
    assert 0 < float(ours.split()[-2]) < 1e-5 and "PyTorch, eager" in run.stdout


@pytest.mark.parametrize("kernel", ["torch", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cross_attention_on_a_raw_context_of_any_length(attend, kernel, request):
    if kernel == "opencl":
        request.getfixturevalue("opencl")
    arrays, context = draw(source_width=16), np.random.default_rng(1).normal(0, 0.5, (77, 16)).astype("f4")
    context.tofile("context.bin")
    run = attend(arrays, kernel, "--context=context.bin", f"--dtype={'fp16' if kernel == 'cuda' else 'fp32'}")
    assert_wrote(run, by_definition(arrays, context), 5e-3 if kernel == "cuda" else 1e-5)


def test_raw_files_in_and_out(attend):
    assert attend(draw(), "--dtype=fp32", suffix=".bin").exit_code == 0
    output = np.fromfile("output.bin", "<f4").reshape(TOKENS, DIM)
    np.testing.assert_allclose(output, by_definition(draw()), atol=1e-4)


@pytest.mark.parametrize(
    "resave",
    [lambda x: x.astype("f8"), lambda x: x.astype(">f4"), np.asfortranarray, np.ravel, lambda x: x[None]],
    ids=["float64", "big-endian", "fortran", "flat", "batch-of-one"],
)
def test_npy_files_as_numpy_saves_them(attend, resave):
    run = attend({name: resave(array) for name, array in draw().items()}, "--dtype=fp32")
    assert_wrote(run, by_definition(draw()))


@pytest.mark.parametrize(
    ("fault", "suffix", "message"),
    [
        ({"key": bytes(10)}, ".bin", "KEY key.bin has 10 bytes, but 80 x 24 float32 values take 7,680"),
        ({"input": b""}, ".bin", "INPUT input.bin has 0 bytes, but 37 x 24 float32 values take 3,552"),
        ({"query": np.ones((DIM, INNER))}, ".npy", "QUERY query.npy is 24 x 80, but should be 80 x 24"),
        ({"out_b": np.ones(5)}, ".npy", "OUT_B out_b.npy is 5, but should be 24"),
        ({"out_b": np.full(DIM, np.nan)}, ".npy", "OUT_B out_b.npy has values that are NaN"),
        ({"out_b": np.array(["a"] * DIM)}, ".npy", "not real numbers"),
        ({"out_b": np.array([{}] * DIM)}, ".npy", "OUT_B out_b.npy is not a readable .npy file"),
        ({"value": b"1,2,3"}, ".npy", "VALUE value.npy is not a readable .npy file"),
        ({"value": b"\x93NUMPY\x01\x00\x04\x00{'a\n"}, ".npy", "VALUE value.npy is not a readable .npy file"),
        ({"value": None}, ".npy", "value.npy: No such file"),
    ],
)
def test_a_bad_file_is_named_and_the_old_output_kept(attend, tmp_path, fault, suffix, message):
    (output := tmp_path / f"output{suffix}").write_text("earlier")
    run = attend(draw() | fault, suffix=suffix)
    assert run.exit_code == 1 and message in run.stderr and run.stderr.count("\n") == 1
    assert output.read_text() == "earlier"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["2"], "unknown backend '2'"),
        (["0", "--dtype=fp16"], "overflows float16: try --dtype fp32"),
        (["--context=out_b.npy", "--rounds=0"], "--rounds"),
    ],
)
def test_bad_options_write_nothing(attend, tmp_path, options, message):
    run = attend(draw() | {"out_b": np.full(DIM, 1e6)}, *options)
    assert run.exit_code and message in run.stderr and not (tmp_path / "output.npy").exists()
