import numpy as np
import pytest

from benchmarks import models, suites
from benchmarks.layers import Layer, conv_layers
from benchmarks.workloads import Workload


@pytest.mark.parametrize(
    "text", [*suites.DENSE_LAYERS, *suites.DEPTHWISE_LAYERS, *suites.HELD_OUT_LAYERS, "6,4,9x20,5,2,g2,n3"]
)
def test_a_layer_survives_text_and_onnx(text: str) -> None:
    layer = Layer.parse(text)
    assert Layer.parse(str(layer)) == layer
    assert conv_layers(layer.to_onnx()) == [layer]


@pytest.mark.parametrize("text", ["8,8,8,3", "8,8,8,3,0", "8,8,8x,3,1", "8,8,8,3,1,g3", "-8,8,8,3,1"])
def test_a_bad_layer_is_named(text: str) -> None:
    with pytest.raises(ValueError, match=text):
        Layer.parse(text)


def test_the_convs_of_a_network_are_found() -> None:
    layers = conv_layers(models.load("resnet18"))
    assert (len(layers), str(layers[0]), str(layers[-1])) == (20, "3,64,224,7,2", "512,512,7,3,1")


def test_the_error_is_relative_to_the_largest_output_and_misses_nothing() -> None:
    workload = Workload.named("4,4,6,3,1")
    (expected,) = workload.expected
    assert workload.error([expected + expected.max() / 4]) == pytest.approx(0.25)
    assert workload.error([expected[0]]) == np.inf
    assert np.isnan(workload.error([np.where(expected == expected.max(), np.nan, expected)]))
