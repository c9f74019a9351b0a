"""Scores as a researcher would write them, with public names only."""

import jax.numpy as jnp

import jaxfit


def high_pass(volume_zyx, voxel_size, resolution):
    return volume_zyx - jaxfit.ops.blur(volume_zyx, resolution / voxel_size)


def pearson(template, mask, sum_with_map):
    """NCC again, with the channels in another order."""
    weights = mask / mask.sum()
    centred = template - (weights * template).sum()
    variance = jnp.maximum(sum_with_map(weights, 0) - sum_with_map(weights, 1) ** 2, 0.02)
    return sum_with_map(weights * centred, 1) / jnp.sqrt(variance * (weights * centred**2).sum())


filtered = jaxfit.Score("high-pass", map_filter=high_pass, template_filter=high_pass)
compared = jaxfit.Score("Pearson", compare=pearson, channels=[jnp.square, lambda values: values])
