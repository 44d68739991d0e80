"""Pretrained transformers against onnxruntime: cut short here, and whole in `make test-models`."""

import pytest

import snaplight as sl
from benchmarks.models import encoders, language
from benchmarks.workloads import Workload
from examples import llama
from tests.support import assert_close, run

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}  # those of `snaplight run --check`
MOST_LAUNCHES_A_LAYER = 10
BOUNDS = {"sequence": 16, "past": 64}
INT4, INT8 = llama.Quantization(4, 32), llama.Quantization(8, 64)


def whole(*values):
    return pytest.param(*values, marks=pytest.mark.whole_models)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "layers", "shape"),
    [
        ("minilm", None, (2, 19)),
        ("vit", 1, None),
        ("mobilevit", None, (1, 3, 64, 128)),
        ("recognizer", None, (1, 3, 48, 104)),
        ("whisper", 1, None),
        *(whole(name, None, None) for name in encoders.NAMES),
    ],
    ids=str,
)
def test_an_encoder_matches_onnxruntime(name, layers, shape, dtype):
    workload = Workload(name, encoders.load(name, layers, shape))
    outputs = run(sl.compile(workload.model, dtype=dtype), *workload.inputs.values())
    assert workload.error(outputs) < TOLERANCES[dtype]


def test_one_compile_of_minilm_serves_every_length():
    model = sl.compile(encoders.load("minilm", 1, (1, "tokens")), bounds={"tokens": 40})
    for length in (40, 1, 13):
        workload = Workload("minilm", encoders.load("minilm", 1, (1, length)))
        assert workload.error(model.run(workload.inputs)) < TOLERANCES["float32"]


@pytest.mark.parametrize("name", ["minilm", "vit", "whisper"])
def test_an_encoder_layer_takes_few_launches(name):
    one, two = (sl.compile(encoders.load(name, layers), dtype="float16").plan for layers in (1, 2))
    assert 0 < len(two.launches) - len(one.launches) <= MOST_LAUNCHES_A_LAYER


@pytest.mark.parametrize(
    ("layers", "quantization", "dtype"),
    [
        (2, None, "float32"),
        (2, INT4, "float16"),
        whole(None, None, "float16"),
        whole(None, INT4, "float32"),
        whole(None, INT4, "float16"),
        whole(None, INT8, "float16"),
    ],
    ids=str,
)
def test_smollm2_gives_onnxruntimes_logits(layers, quantization, dtype):
    """onnxruntime dequantises the weights, and multiplies in float32."""
    network = llama.build(quantization=quantization, layers=layers)
    model = sl.compile(network, dtype=dtype, bounds=BOUNDS, caches=llama.caches(network))
    for route in model.plan.routes:  # the embedding, the last norm and the logits take the other four
        assert len(route.launches) <= MOST_LAUNCHES_A_LAYER * len(model.plan.caches) // 2 + 4
    reference = language.Reference(network)
    for inputs in language.seeded_runs(16, 5, 1, 1, 3):
        assert_close(*model.run(inputs), *reference.run(inputs), TOLERANCES[dtype])
