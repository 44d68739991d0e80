"""The manual's Python examples run, page by page and in order, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax, s_tir, te
from tvm.s_tir import dlight

import snaplight as sl
from benchmarks.layers import Layer
from snaplight.runtime.devices import find_device
from tests.runtime.test_rpc import at  # noqa: F401
from tests.support import prim_func, random, relax_module, scheduled

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LAYER = Layer.parse("3,4,8,1,1")


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def doubling():
    x = te.placeholder((2, 8, 4), "float32", "x")
    return prim_func(x, te.compute(x.shape, lambda *index: 2 * x[index]))


def saved_network(shape=LAYER.input_shape):
    network = LAYER.to_onnx()
    network.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    network.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(network, "net.onnx")


def integer_operands():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 3, 8, 8), "uint8"))
    builder.function("main", [x]).__enter__()
    weights, bias = relax.const(np.ones((4, 3, 3, 3), "int8")), relax.const(np.ones(4, "int32"))
    numbers = {"x_zero": 3, "y_zero": 5, "x_scale": 0.1, "y_scale": 0.5, "weight_scales": np.full(4, 0.1)}
    return {"builder": builder, "x": x, "weights": weights, "bias": bias, **numbers}


def given(page, monkeypatch):
    """The names and files that a page takes its reader to have."""
    saved_network(("batch", 3, "height", "width") if page == "onnx.md" else LAYER.input_shape)
    names = {"sl": sl, "np": np, "tvm": tvm, "relax": relax, "array": random(LAYER.input_shape)}
    names["mod"] = relax_module(relax.op.nn.relu, x=(2, 8))
    if page in ("benchmarks.md", "devices.md", "export.md"):
        names |= {"model": (model := sl.compile("net.onnx")), "plan": model.plan}
    if page == "cli.md":
        np.savez("out.npz", **{"/head/scores": names["array"]})
    if page == "dlight.md":
        names["MyRule"] = dlight.gpu.Fallback  # it is used before the page defines it
    if page == "hexagon-rules.md":
        monkeypatch.setattr(relax.BlockBuilder, "_stack", [])  # the example's function is never finished
        names |= integer_operands()
    if page == "rpc.md":
        names |= {"scheduled_func": scheduled(doubling()), "arrays": [random((2, 8, 4))]}
    if page == "storage.md":
        names["sch"] = s_tir.Schedule(doubling())
        (names["block_info"],) = dlight.normalize_prim_func(names["sch"])
    return names


@named([page for page in PAGES if EXAMPLE.search(page.read_text())])
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": __name__, **given(page.name, monkeypatch)}
    for example in EXAMPLE.finditer(text):
        # This machine's device stands in for a phone, and the tests' own tracker for the reader's.
        code = re.sub(r'"(adb[^"]*|intel)"', repr(find_device(None).id), example[1])
        if "rpc://" in code:
            code = re.sub(r'rpc://[^"]*', f"{request.getfixturevalue('at')['tracker']}/phone", code)
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + code, page, "exec", dont_inherit=True), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", page.read_text()))


@named(PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in links(page):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in ROOT.glob("docs/*.md")} - {file for file, _ in links(index)} == {index.name}


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in sl.__all__ if not re.search(rf"`(sl\.)?{name}\b", text)] == []
