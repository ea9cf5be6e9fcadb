"""The handful of operations that networks call, and the backends that implement them."""

import torch

from sdfast.backends.opencl import opencl_backend
from sdfast.backends.protocol import Backend
from sdfast.backends.pytorch import TorchBackend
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
        ops = TorchBackend()
        ops.fp8 = device.type in ("cpu", "cuda")  # Metal has no such type
        return ops
    if obstacle:
        raise SdfastError(f"the CUDA kernels cannot run: {obstacle}")

    try:
        from sdfast.backends.cuda import CudaBackend  # its libraries are absent on a Mac
    except ImportError as error:
        raise KernelError(f"cuda-core or cuda-bindings is missing or too old ({error})") from None
    return CudaBackend(device, dtype, force=force, wgmma=name != "cuda-sm80")


class BackendChoice:
    """A host's backend for each device and dtype. PyTorch's stands in where the kernels cannot run."""

    def __init__(self, name: str | None = None, force: bool = False) -> None:
        self._name, self._force = name, force
        self._failure: str | None = None
        self._backends: dict[tuple[torch.device, torch.dtype], Backend] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return BackendChoice, (self._name, self._force)

    def get(self, device: torch.device, dtype: torch.dtype) -> Backend:
        if (device, dtype) not in self._backends:
            try:
                name = "torch" if self._failure else self._name
                self._backends[device, dtype] = create_backend(name, device, dtype, self._force)
            except KernelError as error:
                self.do_without_kernels(error)
                return self.get(device, dtype)
        return self._backends[device, dtype]

    def do_without_kernels(self, error: KernelError) -> None:
        """Moves to PyTorch's operations, unless the kernels were asked for by name."""
        if self._name or self._force or self._failure:
            raise error
        self._failure, self._backends = f"PyTorch's operations stand in, because {error}", {}

    def notices(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Why a GPU does not get the kernels."""
        if self._name is None and device.type == "cuda" and (obstacle := why_no_kernels(device, dtype)):
            return [f"PyTorch's operations stand in for the CUDA kernels: {obstacle}"]
        return [self._failure] if self._failure else []
