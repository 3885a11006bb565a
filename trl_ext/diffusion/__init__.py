"""Tune text-to-image diffusion models by reward. The trainers are exported by `trl_ext` itself."""

from trl_ext.diffusion.rewards import ClipScore, jpeg_compressibility

__all__ = ["ClipScore", "jpeg_compressibility"]
