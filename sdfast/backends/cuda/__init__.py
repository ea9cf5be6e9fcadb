"""The operations on our own CUDA kernels, which NVRTC compiles at run time."""

from sdfast.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
