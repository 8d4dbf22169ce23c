"""The fingerprint by which replicas on a device are compared tells apart what differs, and nothing else."""

import random

import pytest
import torch

from relight._torch import dtypes, fingerprint, tensors
from relight._torch.fingerprint import ROW_SIZE, fingerprints

DTYPES = [*dtypes.TO_SAFETENSORS, torch.complex128, torch.float8_e4m3fnuz]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(fingerprint, "_BATCH_ROWS", 3)
    monkeypatch.setattr(fingerprint, "_SMALL_PIECE", ROW_SIZE)


def noise(size, seed=0):
    return torch.frombuffer(bytearray(random.Random(seed).randbytes(size)), dtype=torch.uint8)


def are_distinct(variants):
    return len(set(fingerprints(variants))) == len(variants)


def test_the_keys_are_odd_and_end_differently():
    keys = fingerprint._keys_on(torch.device("cpu"))
    assert (keys & 1).all()
    assert len((keys & 0xFFFFFFFF).unique()) == len(keys)


@pytest.mark.parametrize("size", [1, 7, ROW_SIZE, 4 * ROW_SIZE + 3])
def test_any_single_bit_counts(size):
    draw = random.Random(size)
    edges = {*range(8), *range(8 * size - 8, 8 * size)}
    for original in (noise(size), torch.zeros(size, dtype=torch.uint8)):
        variants = [original]
        for bit in edges | {draw.randrange(8 * size) for _ in range(150)}:
            variants.append(original.clone())
            variants[-1][bit // 8] ^= 1 << bit % 8
        assert are_distinct(variants)


def test_changes_that_cancel_in_a_sum_count():
    draw = random.Random(0)
    original = torch.randn(4, ROW_SIZE // 4, generator=torch.Generator().manual_seed(0))
    variants = [original, -original, original.flip(0), original.flip(1), original.roll(1), original.T.contiguous()]
    for _ in range(100):
        rows, columns = draw.sample(range(4), 2), draw.sample(range(ROW_SIZE // 4), 2)
        in_row, in_column, signs, corners = (original.clone() for _ in range(4))
        in_row[rows[0], columns] = original[rows[0], columns[::-1]]
        in_column[rows, columns[0]] = original[rows[::-1], columns[0]]
        signs[rows[0], columns] *= -1
        corners.view(torch.int32)[rows[0], columns] += torch.tensor([1, -1], dtype=torch.int32)
        corners.view(torch.int32)[rows[1], columns] -= torch.tensor([1, -1], dtype=torch.int32)
        variants += [in_row, in_column, signs, corners]
    assert are_distinct(list({variant.numpy().tobytes(): variant for variant in variants}.values()))
    assert are_distinct([torch.tensor([0.0]), torch.tensor([-0.0])])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_only_the_values_count(dtype):
    data = noise(70 * 11 * 90 * dtype.itemsize)
    if dtype == torch.bool:
        data &= 1
    whole = tensors.as_bits(data.view(dtype).view(70, 11, 90))
    views = [whole, whole.permute(2, 0, 1), whole[1::2, :, 3:], whole[3, 4, 5], whole[:0], whole.view(-1)[1:]]
    views += [whole[:1, 0, 0], whole[0, :1].expand(500, 90)]
    if dtype.is_complex:
        whole.nan_to_num_()
        views += [whole.conj(), whole.conj().imag]
    alone = [fingerprints([torch.empty(view.shape, dtype=view.dtype).copy_(view)])[0] for view in views]
    assert fingerprints(views) == alone
    assert fingerprints(views[::-1]) == alone[::-1]
    assert len({alone[0], alone[1], alone[2]}) == 3
