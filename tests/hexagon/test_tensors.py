import numpy as np
import pytest

import snaplight as sl
from snaplight.hexagon import layouts, tensors
from snaplight.hexagon.tensors import RowMajor, Storage
from tests.hexagon.support import counting

KIB = 1024


def test_blocks_land_at_their_offsets_and_nowhere_else():
    storage, array = Storage(64, alignment=4), counting((2, 5))
    storage.data[:] = 0xFF
    tensor = storage.allocate([40, 0, 16], (2, 5), "int16", RowMajor(4)).copy_from(array)
    assert (tensor.shape, tensor.physical_shape) == ((2, 5), (3, 4))
    expected = np.full(32, -1, "int16")
    expected[20:24], expected[:4], expected[8:12] = [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]
    np.testing.assert_array_equal(storage.data.view("int16"), expected)
    tensor.copy_to(flat := np.zeros_like(array))
    np.testing.assert_array_equal(flat, array)


def test_copies_between_block_sizes_survive_a_shared_storage():
    shape, storage = (1, 9, 3, 33), Storage(8 * KIB, alignment=2)
    array = counting(shape)
    small = storage.allocate(range(1782, 0, -198), shape, "int16", RowMajor(99)).copy_from(array)
    large = storage.allocate([1000, 0], shape, "int16", RowMajor(500)).copy_from(small)
    blocked = storage.allocate([6 * KIB, 0, 4 * KIB, 2 * KIB], shape, "int16", layouts.ACTIVATIONS_16BIT)
    large.copy_to(blocked)
    np.testing.assert_array_equal(blocked.numpy(), array)
    blocks = storage.data.view("int16").reshape(4, KIB)[[3, 0, 2, 1]]
    np.testing.assert_array_equal(blocks, layouts.blockize(array))


def test_weight_chunks_take_only_their_own_size():
    weights, storage = counting((1, 5, 3, 2)), Storage(10 * KIB)
    layout = layouts.WeightLayout(weights.shape)
    tensor = storage.allocate([8 * KIB, 0], weights.shape, "int16", layout).copy_from(weights)
    np.testing.assert_array_equal(storage.data.view("int16"), np.concatenate(layouts.chunkify(weights)[::-1]))
    np.testing.assert_array_equal(tensor.numpy(), weights)
    with pytest.raises(tensors.OverlapError):
        storage.allocate([6 * KIB, 0], weights.shape, "int16", layout)


def test_a_null_block_reads_as_zero():
    tensor = Storage(2 * KIB).allocate([None, 0], (4,), "int16", RowMajor(2)).copy_from(counting((4,)))
    assert tensor.numpy().tolist() == [0, 0, 3, 4]


@pytest.mark.parametrize(
    ("offsets", "error"),
    [
        ([0, 0], tensors.OverlapError),
        ([2 * KIB, 0], tensors.OverlapError),
        ([0, 4 * KIB + 128], tensors.AlignmentError),
        ([0, 14 * KIB], tensors.OutOfRangeError),
        ([-4 * KIB, 0], tensors.OutOfRangeError),
        (np.array([0, 2**31 - 2 * KIB], "int32"), tensors.OutOfRangeError),
        ([0], tensors.OffsetError),
        ([0, 4096.0], tensors.OffsetError),
    ],
)
def test_bad_offsets_are_refused(offsets, error):
    storage = Storage(16 * KIB)
    storage.allocate([12 * KIB, 8 * KIB], (2, KIB), "float32", RowMajor(KIB))
    with pytest.raises(error):
        storage.allocate(offsets, (2, KIB), "float32", RowMajor(KIB))


def test_runtime_layouts_keep_their_alignment_and_type():
    storage = Storage(4 * KIB, alignment=128)
    with pytest.raises(tensors.AlignmentError):
        storage.allocate([128], (1, 1, 1, 1), "uint8", layouts.ACTIVATIONS_8BIT)
    with pytest.raises(sl.InputError, match="does not hold"):
        storage.allocate([0], (1, 1, 1, 1), "float16", layouts.ACTIVATIONS_8BIT)


@pytest.mark.parametrize("other", [counting((4,)), counting((2, 2), "uint16")])
def test_a_copy_neither_reshapes_nor_converts(other):
    tensor = Storage(2 * KIB).allocate([0], (2, 2), "int16", RowMajor(4))
    for copy in (tensor.copy_from, tensor.copy_to):
        with pytest.raises(sl.InputError, match="cannot copy"):
            copy(other)
