"""The host that owns its model: requests in, pictures out."""

from sdfast.engine.engine import Engine, Result
from sdfast.sampling.prepared import PreparedRequest

__all__ = ["Engine", "PreparedRequest", "Result"]
