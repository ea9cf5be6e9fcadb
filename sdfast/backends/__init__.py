"""The handful of operations that the fused blocks call, and the backends that implement them."""

import torch

from sdfast.backends.opencl import opencl_backend
from sdfast.backends.reference import Backend
from sdfast.errors import KernelError, SdfastError

BACKENDS = ("cuda", "cuda-sm80", "opencl", "torch")


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """What keeps our CUDA kernels from serving a model, if anything."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the model is on {device.type}, not on an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than sm_80"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"the model is {str(dtype).removeprefix('torch.')}, not float16 or bfloat16"
    return None


def create_backend(
    name: str | None, device: torch.device, dtype: torch.dtype, force: bool = False
) -> Backend:
    """The named backend, or the best one for the device. `force` uses our kernels even where they lose."""
    if name not in (None, *BACKENDS):
        raise SdfastError(f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}")
    if name == "opencl":
        if dtype not in (torch.float32, torch.float16):
            raise SdfastError(
                f"the OpenCL kernels take fp32 or fp16, not {str(dtype).removeprefix('torch.')}"
            )
        return opencl_backend()
    obstacle = why_no_kernels(device, dtype)
    if name == "torch" or (obstacle and name is None and not force):
        ops = Backend()
        ops.fp8 = device.type in ("cpu", "cuda")  # Metal has no such type
        return ops
    if obstacle:
        raise SdfastError(f"the CUDA kernels cannot run: {obstacle}")

    try:
        from sdfast.backends.cuda import CudaBackend  # its libraries are absent on a Mac
    except ImportError as error:
        raise KernelError(f"cuda-core or cuda-bindings is missing or too old ({error})") from None
    return CudaBackend(device, dtype, force=force, wgmma=name != "cuda-sm80")
