"""Caches, threads, tiles and DMA."""

import numpy as np

from ..kind import Made, both, buffered_map, need, ops, right_kernel, spatial, stale, unlisted, weighted
from ..layout import CHANNEL_FIRST

planar_map = both(buffered_map, lambda step: len(step.shape) == 4 and min(step.shape[2:]) >= 4)


def _left_stale(name, where, choose):
    """`choose(index, rng)` marks the places of the buffer that keep what it held."""

    def make(step, rng, port):
        held, left = stale(step, port), choose(np.arange(np.prod(step.shape)), rng)
        step.after.append(lambda y, run: np.where(run.shaped(left, y), held(y, run), y))

    unlisted(name, where)(make)


_left_stale("memory.cache_lines_stale", buffered_map, lambda at, rng: (rng.random(at.size) < 0.2)[at // 8])
_left_stale("memory.one_thread_not_joined", buffered_map, lambda at, rng: at * 4 // at.size == 2)
_left_stale("memory.loop_steps_by_two", buffered_map, lambda at, rng: at % 2 == 1)
_left_stale("memory.starts_at_one", both(weighted, lambda step: step.stored), lambda at, rng: at == 0)
_left_stale("memory.call_left_out", both(weighted, lambda step: step.stored), lambda at, rng: at >= 0)


@unlisted("memory.cleared_in_part", weighted)
def cleared_in_part(step, rng, port):
    """memset is given a count of values for a count of bytes."""
    held = stale(step, port)
    step.after.append(lambda y, run: y + held(y, run) * run.shaped(np.arange(y.size) >= y.size // 4, y))


@unlisted("memory.input_arrives_late", both(weighted, lambda step: step.inputs != ["input"]))
def input_arrives_late(step, rng, port):
    """The layer starts when DMA has brought three quarters of its input."""
    step.before.append(lambda x, run: x * run.shaped(np.arange(x.size) < 0.75 * x.size, x))


@unlisted("memory.short_index_wraps", both(buffered_map, lambda step: np.prod(step.shape) > 512))
def short_index_wraps(step, rng, port):
    def wrap(y, run):
        buffer = np.zeros(y.size, y.dtype)
        buffer[np.arange(y.size) % 256] = run.flat(y)
        return run.shaped(buffer, y)

    step.after.append(wrap)


@unlisted("memory.tiles_overlap", both(ops("Conv"), planar_map))
def tiles_overlap(step, rng, port):
    """The row where two tiles meet is summed into by both."""
    step.after.append(lambda y, run: y * (1 + (np.arange(y.shape[2]) % 4 == 3))[:, None])


@unlisted("memory.sum_starts_from_garbage", weighted, same_as={"bias": "every output has one offset"})
def sum_starts_from_garbage(step, rng, port):
    step.after.append(lambda y, run: y + 0.37)


@unlisted("padding.tiles_without_halo", both(ops("Conv"), lambda s: planar_map(s) and s.p.kernel[0] == 3))
def tiles_without_halo(step, rng, port):
    """Each half of the picture is convolved by itself, so the rows where they meet see zeros."""
    kernel, half = right_kernel(step), step.shape[2] // 2
    need(step.p.strides[0] == 1)

    def tiled(run, x):
        upper = (np.arange(x.shape[2]) < half)[:, None]
        return np.where(upper, kernel(run, x * upper), kernel(run, x * ~upper))

    step.kernel = tiled
    return Made(same_as={"window": "taps are left out", "memory": "the tile is too small"})


@unlisted("layout.left_in_tiles", planar_map, style=CHANNEL_FIRST)
def left_in_tiles(step, rng, port):
    height, width = step.shape[2:]
    need(height % 2 == width % 2 == 0 and all(user.op != "Mean" for user in step.users))
    step.after.append(
        lambda y, run: y.reshape(-1, height // 2, 2, width // 2, 2).swapaxes(2, 3).reshape(y.shape)
    )


@unlisted("layout.channels_rotated", both(weighted, lambda step: step.shape[1] > 4))
def channels_rotated(step, rng, port):
    """A ring buffer's head is not reset."""
    need(step.sources[0].shape[1] > 3)
    step.before.append(lambda x, run: np.roll(x, 3, 1))
    return Made(same_as={"weights": "each filter meets other channels", "memory": "the pointer is off"})


@unlisted("layout.flatten_columns_first", both(ops("Flatten"), lambda s: len(s.sources[0].shape) == 4))
def flatten_columns_first(step, rng, port):
    need(spatial(step.sources[0]))
    step.before.append(lambda x, run: x.swapaxes(2, 3))
    return Made(same_as={"weights": "the next layer's columns are in another order"})


@unlisted("layout.concat_alternates", ops("Concat"))
def concat_alternates(step, rng, port):
    need(len({source.shape for source in step.sources}) == 1)
    step.kernel = lambda run, *parts: np.stack(parts, 2).reshape(step.shape)
