"""The product within each channel, on the pairs of a support. It lists no triples."""

import triton
import triton.language as tl

from pyg_univgnn._kernels.triton.common_kernel import kernel, lane_offsets, program


@triton.jit
def _search(
    second: tl.tensor, wanted: tl.tensor, start: tl.tensor, length: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    """Return the last place with no more than ``wanted``, in each sorted range of ``second``."""
    place = tl.broadcast_to(start, wanted.shape)
    while longest > 1:
        half = length // 2
        place = tl.where(tl.load(second + place + half) <= wanted, place + half, place)
        length -= half
        longest -= longest // 2
    return place


@kernel
def run(
    last: tl.int64,
    channels: tl.int64,
    out: tl.tensor,
    count: tl.int64,
    first: tl.tensor,
    second: tl.tensor,
    transposed: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    a: tl.tensor,
    a_row: tl.int64,
    a_channel: tl.int64,
    flip_a: tl.int32,
    b: tl.tensor,
    b_row: tl.int64,
    b_channel: tl.int64,
    flip_b: tl.int32,
    PAIRS: tl.constexpr,
    TERMS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write some pairs of ``out_ij = sum_k a_ik b_jk``. A flipped factor is read as its transpose.

    It walks the shorter of rows i and j, and searches the longer, so a hub costs its neighbours
    little. The threads search for one k each, and then all read what each has found.
    """
    task, channel = program(last, channels, LANES)
    a += lane_offsets(channel, channels, a_channel)
    b += lane_offsets(channel, channels, b_channel)
    pair = tl.minimum(task * PAIRS + tl.arange(0, PAIRS)[:, None], count - 1)
    i, j = tl.load(first + pair), tl.load(second + pair)
    walks_i = tl.load(lengths + i) <= tl.load(lengths + j)
    short, long = tl.where(walks_i, i, j), tl.where(walks_i, j, i)
    short_start, short_length = tl.load(starts + short), tl.load(lengths + short)
    long_start, long_length = tl.load(starts + long), tl.load(lengths + long)
    longest = tl.max(long_length)

    total = tl.full((PAIRS, 1, LANES), 0, tl.float32)
    for done in range(0, tl.max(short_length), TERMS):
        step = done + tl.arange(0, TERMS)[None, :]
        walked = short_start + tl.minimum(step, short_length - 1)
        k = tl.load(second + walked)
        found = _search(second, k, long_start, long_length, longest)
        is_term = (step < short_length) & (tl.load(second + found) == k)
        ik, jk = tl.where(walks_i, walked, found), tl.where(walks_i, found, walked)
        if flip_a:
            ik = tl.load(transposed + ik)
        if flip_b:
            jk = tl.load(transposed + jk)
        left = tl.load(a + (ik * a_row)[:, :, None], is_term[:, :, None], 0)
        right = tl.load(b + (jk * b_row)[:, :, None], is_term[:, :, None], 0)
        total += tl.sum(left * right, 1, keep_dims=True)
    row = task * PAIRS + tl.arange(0, PAIRS)[:, None, None]
    tl.store(out + row * channels + channel, total, (row < count) & (channel < channels))
