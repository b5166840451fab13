"""How far each codec may move each value, worked out from the manual's words in numpy's double precision."""

import numpy as np


def exact(values):
    return np.zeros_like(values)


def float16(values):
    return np.maximum(np.abs(values) * 2.0**-11 + 2.0**-25, np.abs(values) - 65504)


def bfloat16(values):
    return np.maximum(np.abs(values) * 2.0**-8 + 2.0**-134, np.abs(values) - (2 - 2.0**-7) * 2.0**127)


def scaled_float16(values):
    distances = np.abs(values - values.mean())
    return distances * 2.0**-11 + distances.max() * 2.0**-40


def min_max(values):
    return np.full_like(values, np.ptp(values) / 510)


def uniform(values):
    reach = 4 * values.std()
    start, stop = max(values.mean() - reach, values.min()), min(values.mean() + reach, values.max())
    step = (stop - start) / 252
    bounds = np.full_like(values, step / 2)
    for tail in (values <= start + step / 2, values >= stop - step / 2):
        if tail.any():
            bounds[tail] = max(np.ptp(values[tail]), step / 2)
    return bounds


def quantile(values):
    """A value stays among its neighbours in rank, give or take the rounding of distances from a median."""
    ordered, ranks = np.sort(values), np.arange(len(values))
    window = len(values) // 160 + 1
    spans = ordered[np.minimum(ranks + window, len(values) - 1)] - ordered[np.maximum(ranks - window, 0)]
    first, last = np.quantile(values, [0.3, 0.7])  # The median is that of a sample.
    distances = np.maximum(np.abs(values - first), np.abs(values - last))
    return spans[np.searchsorted(ordered, values)] + distances * 2.0**-6 + np.ptp(values) * 2.0**-28


def _block_scales(values, block):
    maxima = [np.abs(values[start : start + block]).max() for start in range(0, len(values), block)]
    return np.repeat(maxima, block)[: len(values)]


def blockwise_8bit(values):
    scales = _block_scales(values, 4096)
    return np.sqrt(np.abs(values) * scales) / 127 + scales / 254**2


def blockwise_4bit(values):
    scales = _block_scales(values, 128)
    return (scales + np.abs(values)) ** 2 / (26 * np.maximum(scales, 1e-300))


BOUNDS = {
    "NoCompression()": exact,
    "Float16Compression()": float16,
    "BFloat16Compression()": bfloat16,
    "ScaledFloat16Compression()": scaled_float16,
    "MinMax8BitQuantization()": min_max,
    "Uniform8BitQuantization()": uniform,
    "Quantile8BitQuantization()": quantile,
    "BlockwiseQuantization()": blockwise_8bit,
    "Blockwise4BitQuantization()": blockwise_4bit,
}
DEPEND_ON_SCALE = {"Float16Compression()", "BFloat16Compression()"}
