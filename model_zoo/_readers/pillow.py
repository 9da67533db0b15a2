"""Pillow, or an error that names the extra that brings it."""

from trainrelay.extras import needs_extra

with needs_extra("vision"):
    from PIL import ExifTags, Image, ImageColor, ImageFile, ImageOps, UnidentifiedImageError

__all__ = ["ExifTags", "Image", "ImageColor", "ImageFile", "ImageOps", "UnidentifiedImageError"]
