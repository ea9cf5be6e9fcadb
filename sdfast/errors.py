"""The one exception that front ends show to users as it is."""


class SdfastError(Exception):
    """A fault that the user can mend, described in one line."""


class Cancelled(SdfastError):
    """Raised by a progress callback to stop a generation between steps."""


class KernelError(SdfastError):
    """A kernel could not be compiled, loaded or launched."""

    def __str__(self) -> str:
        return f"the CUDA kernels cannot run: {super().__str__()}"


class OutOfMemory(SdfastError):
    """The work does not fit the device's memory. Freeing some, such as another model's, may help."""
