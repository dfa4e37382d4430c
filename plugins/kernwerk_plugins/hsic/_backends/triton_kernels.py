"""The two passes of the tiled path as Triton kernels. A tile lives in registers and is never stored.

A program owns one block of rows and one span of columns, and writes only its own sums, so a result
does not depend on the order in which programs run. Sums within a tile are in float32, and sums over
tiles in float64. The diagonal is left out. All arrays are padded to whole blocks.

Each side comes as `high + low`, and its CHUNK says how a tile is made of them:

- COLUMN: two float32 vectors, whose differences lose no digits.
- NARROW: float16 rows of just that width. Three tensor-core products keep 22 bits; TF32 would keep 11.
- WIDE: the same, for any multiple of that width.
"""

# Triton reads annotations as part of a kernel's signature.
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

#: The rows of one Hopper tensor-core instruction.
BLOCK = tl.constexpr(64)
COLUMN, NARROW, WIDE = tl.constexpr(1), tl.constexpr(32), tl.constexpr(64)
#: Values are multiplied by this before they are split, so that the low part does not underflow float16.
SCALE = tl.constexpr(1024.0)
LOG2_E = tl.constexpr(math.log2(math.e))
# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_SIZES = ["m", "first_block", "span"]


@triton.jit
def _offsets(index, width, start, CHUNK: tl.constexpr):
    return index.to(tl.int64)[:, None] * width + (start + tl.arange(0, CHUNK))[None, :]


@triton.jit
def _product(a_high, a_low, b_high, b_low):
    # Tensor cores truncate as they add. So the small terms go first, and no long sum is left to them.
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _inner_products(high, low, width, start, rows, columns, CHUNK: tl.constexpr):
    left, right = _offsets(rows, width, start, CHUNK), _offsets(columns, width, start, CHUNK)
    right_high, right_low = tl.trans(tl.load(high + right)), tl.trans(tl.load(low + right))
    return _product(tl.load(high + left), tl.load(low + left), right_high, right_low)


@triton.jit
def _differences(high, low, rows, columns):
    highs = tl.load(high + columns)[None, :] - tl.load(high + rows)[:, None]
    return highs + (tl.load(low + columns)[None, :] - tl.load(low + rows)[:, None])


@triton.jit
def _zeros_laid_out_like_a_product():
    """A COLUMN's tile adds these. That keeps each row within four threads, and row sums cheap."""
    nothing = tl.zeros((BLOCK, 16), tl.float16)
    return tl.sum(tl.dot(nothing, tl.trans(nothing)), 1)[:, None]


@triton.jit
def _tile(high, low, half_norms, width, rows, columns, zeros, CHUNK: tl.constexpr):
    if CHUNK == COLUMN:
        differences = _differences(high, low, rows, columns)
        exponents = differences * differences * (LOG2_E * -0.5) + zeros
    else:
        if CHUNK == NARROW:
            products = _inner_products(high, low, CHUNK, 0, rows, columns, CHUNK)
        else:
            products = tl.zeros((BLOCK, BLOCK), tl.float32)
            for start in range(0, width, CHUNK):
                products += _inner_products(high, low, width, start, rows, columns, CHUNK)
        exponents = products * (LOG2_E / (SCALE * SCALE)) - tl.load(half_norms + rows)[:, None]
        exponents -= tl.load(half_norms + columns)[None, :]
    return tl.exp2(exponents)


@triton.jit
def _program_range(m, first_block, span):
    """This program's rows, where their sums go in an array of (spans, own rows), and its columns' ends."""
    rows = (first_block + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    slots = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    begin = tl.program_id(1) * span * BLOCK
    return rows, slots, begin, tl.minimum(begin + span * BLOCK, m)


@triton.jit
def _valid_mask(rows, columns, m):
    return (rows[:, None] != columns[None, :]) & (columns < m)[None, :]


@triton.jit
def _row_sums(tile):
    return tl.sum(tile, 1).to(tl.float64)


@triton.jit
def _centre(tile, shifts, rows, columns, mask):
    centred = tile - tl.load(shifts + rows)[:, None] - tl.load(shifts + columns)[None, :]
    return tl.where(mask, centred, 0.0)


@triton.jit
def _weighted_rows(weights, high, low, offsets):
    """weights @ rows. Each row of weights is first scaled into float16's range, as it may be tiny."""
    units = tl.maximum(tl.max(tl.abs(weights), 1), 1e-30) * (1 / SCALE)
    scaled = weights * (1 / units)[:, None]
    scaled_high = scaled.to(tl.float16)
    scaled_low = (scaled - scaled_high.to(tl.float32)).to(tl.float16)
    product = _product(scaled_high, scaled_low, tl.load(high + offsets), tl.load(low + offsets))
    return (product * (units * (1 / SCALE))[:, None]).to(tl.float64)


@triton.jit(do_not_specialize=_SIZES)
def sum_rows(
    k_high, k_low, k_half_norms, k_width, l_high, l_low, l_half_norms, l_width,
    k_sums, l_sums,
    m, first_block, span,
    K_CHUNK: tl.constexpr, L_CHUNK: tl.constexpr,
):  # fmt: skip
    """The row sums of K and of L."""
    rows, slots, begin, end = _program_range(m, first_block, span)
    zeros = _zeros_laid_out_like_a_product()
    k_sum, l_sum = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for first in range(begin, end, BLOCK):
        columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        mask = _valid_mask(rows, columns, m)
        k_tile = _tile(k_high, k_low, k_half_norms, k_width, rows, columns, zeros, K_CHUNK)
        k_sum += _row_sums(tl.where(mask, k_tile, 0.0))
        l_tile = _tile(l_high, l_low, l_half_norms, l_width, rows, columns, zeros, L_CHUNK)
        l_sum += _row_sums(tl.where(mask, l_tile, 0.0))
    tl.store(k_sums + slots, k_sum)
    tl.store(l_sums + slots, l_sum)


@triton.jit(do_not_specialize=_SIZES)
def sum_products(
    k_high, k_low, k_half_norms, k_width, l_high, l_low, l_half_norms, l_width,
    k_shifts, l_shifts, totals, weight_sums, grad_sums,
    m, first_block, span,
    K_CHUNK: tl.constexpr, L_CHUNK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """The row sums of K̃∘L̃. With BACKWARD also those of W = K̃∘L, and sums for the gradient in L's rows v.

    These are Σⱼ Wᵢⱼ(vⱼ − vᵢ) for a COLUMN, and otherwise Σⱼ Wᵢⱼvⱼ. `grad_sums` must start at zero.
    """
    rows, slots, begin, end = _program_range(m, first_block, span)
    zeros = _zeros_laid_out_like_a_product()
    total, weight_sum = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    column_grad, narrow_grad = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK, NARROW), tl.float64)
    for first in range(begin, end, BLOCK):
        columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        mask = _valid_mask(rows, columns, m)
        k_tile = _tile(k_high, k_low, k_half_norms, k_width, rows, columns, zeros, K_CHUNK)
        k_centred = _centre(k_tile, k_shifts, rows, columns, mask)
        l_tile = _tile(l_high, l_low, l_half_norms, l_width, rows, columns, zeros, L_CHUNK)
        # Centring L too changes nothing in exact arithmetic, but then the shifts' rounding cancels.
        total += _row_sums(k_centred * _centre(l_tile, l_shifts, rows, columns, mask))
        if BACKWARD:
            weights = k_centred * l_tile
            if L_CHUNK == COLUMN:
                column_grad += _row_sums(weights * _differences(l_high, l_low, rows, columns))
            elif L_CHUNK == NARROW:
                weight_sum += _row_sums(weights)
                narrow_grad += _weighted_rows(weights, l_high, l_low, _offsets(columns, NARROW, 0, NARROW))
            else:
                weight_sum += _row_sums(weights)
                for start in range(0, l_width, WIDE):
                    grad = _weighted_rows(weights, l_high, l_low, _offsets(columns, l_width, start, WIDE))
                    # Too many sums for registers. Only one thread adds to each, so their order is fixed.
                    tl.atomic_add(grad_sums + _offsets(slots, l_width, start, WIDE), grad, sem="relaxed")
    tl.store(totals + slots, total)
    if BACKWARD:
        tl.store(weight_sums + slots, weight_sum)
        if L_CHUNK == COLUMN:
            tl.store(grad_sums + slots, column_grad)
        elif L_CHUNK == NARROW:
            tl.store(grad_sums + _offsets(slots, NARROW, 0, NARROW), narrow_grad)
