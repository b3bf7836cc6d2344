"""Encoded images, decoded, cropped and resized into batches."""

from rowdeal.columns.images.spec import image

__all__ = ["image"]
