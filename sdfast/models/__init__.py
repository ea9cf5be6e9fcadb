"""Loading a stock diffusers pipeline from a name, a hub id, a folder or a checkpoint."""

from sdfast.models.catalog import read_catalog
from sdfast.models.loading import Model, load_model

__all__ = ["Model", "load_model", "read_catalog"]
