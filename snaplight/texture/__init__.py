"""Texture scopes: their image extents, the choice among them, and their lowering."""

from snaplight.texture.scopes import TEXTURE_SCOPES, image_extents
from snaplight.texture.storage import Storage, explain_texture_storage, get_texture_storage

__all__ = [
    "TEXTURE_SCOPES",
    "Storage",
    "explain_texture_storage",
    "get_texture_storage",
    "image_extents",
]
