"""The matrix product within each channel, with channels last and graphs of any sizes."""

import triton.language as tl

from pyg_univgnn._kernels.triton.common_kernel import kernel, lane_offsets, program, read_tile


@kernel
def run(
    last: tl.int64,
    channels: tl.int64,
    out: tl.tensor,
    tiles: tl.tensor,
    a: tl.tensor,
    a_row: tl.int64,
    a_channel: tl.int64,
    flip_a: tl.int32,
    b: tl.tensor,
    b_row: tl.int64,
    b_channel: tl.int64,
    flip_b: tl.int32,
    SIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write a tile of ``out_ij = sum_k a_ik b_jk``. A flipped factor is read as its transpose."""
    task, channel = program(last, channels, LANES)
    n, _, origin, number = read_tile(tiles, task)
    across = (n + SIDE - 1) // SIDE
    i = (number // across * SIDE + tl.arange(0, SIDE)[:, None, None]).to(tl.int64)
    j = (number % across * SIDE + tl.arange(0, SIDE)[None, :, None]).to(tl.int64)

    # Past an edge the last entry is read again, so the loop needs no mask.
    a += lane_offsets(channel, channels, a_channel)
    b += lane_offsets(channel, channels, b_channel)
    a_i, a_k = tl.where(flip_a != 0, 1, n), tl.where(flip_a != 0, n, 1)
    b_j, b_k = tl.where(flip_b != 0, 1, n), tl.where(flip_b != 0, n, 1)
    left = a + (origin + tl.minimum(i, n - 1) * a_i) * a_row
    right = b + (origin + tl.minimum(j, n - 1) * b_j) * b_row
    total = tl.full((SIDE, SIDE, LANES), 0, tl.float32)
    for _k in range(n):
        total += tl.load(left) * tl.load(right)
        left += a_k.to(tl.int64) * a_row
        right += b_k.to(tl.int64) * b_row
    inside = (i < n) & (j < n) & (channel < channels)
    tl.store(out + (origin + i * n + j) * channels + channel, total, inside)
