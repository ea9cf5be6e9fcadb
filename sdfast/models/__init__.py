"""Loading a stock diffusers pipeline from a name, a hub id, a folder or a checkpoint."""

from sdfast.models.catalog import read_catalog
from sdfast.models.loading import load_model
from sdfast.models.model import Model
from sdfast.models.sources.folder import ModelFolder

__all__ = ["Model", "ModelFolder", "load_model", "read_catalog"]
