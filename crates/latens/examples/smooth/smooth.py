"""Calls the library of lib.rs on NumPy's arrays, or with --torch on PyTorch's on a GPU, and checks its results.

cargo build --release --example smooth
python crates/latens/examples/smooth/smooth.py target/release/examples/libsmooth.so
"""

import argparse
import atexit
import ctypes
from typing import Any

import numpy as np

CAPSULE = b"dltensor_versioned"
USED_CAPSULE = b"used_dltensor_versioned"
MESSAGE_BYTES = 1024


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
capsule_pointer = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
rename_capsule = python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)


class Exported:
    """A tensor that the library has returned. It must be given to one `from_dlpack`, which takes it over."""

    def __init__(self, pointer: int, device: tuple[int, int]) -> None:
        self.pointers = [pointer]
        self.device = device

    def __dlpack__(self, **_: Any) -> Any:
        return new_capsule(self.pointers.pop(), CAPSULE, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


class Library:
    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        atexit.register(library.latens_smooth_close)
        self.function = library.latens_smooth
        self.function.argtypes = [ctypes.c_void_p, ctypes.c_uint32, ctypes.c_char_p, ctypes.c_size_t]
        self.function.restype = ctypes.c_void_p

    def smooth(self, x: Any, steps: int) -> Any:
        capsule = x.__dlpack__(max_version=(1, 0))
        pointer = capsule_pointer(capsule, CAPSULE)
        rename_capsule(capsule, USED_CAPSULE)
        message = ctypes.create_string_buffer(MESSAGE_BYTES)
        result = self.function(pointer, steps, message, MESSAGE_BYTES)
        if result is None:
            raise ValueError(message.value.decode(errors="replace"))
        return Exported(result, x.__dlpack_device__())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--torch", action="store_true")
    options = parser.parse_args()
    library = Library(options.library)

    x: Any = np.random.default_rng(0).normal(size=(300, 200))
    xp: Any = np
    if options.torch:
        import torch

        x, xp = torch.tensor(x, device="cuda"), torch

    for view in [x, x.T, x[3::2, 1:], x + 1j * x]:
        expected = view
        for _ in range(10):
            expected = (xp.roll(expected, 1, -1) + xp.roll(expected, -1, -1) + expected) / 3
        if not xp.allclose(xp.from_dlpack(library.smooth(view, 10)), expected, rtol=0, atol=1e-14):
            raise SystemExit(f"the result for shape {view.shape} is wrong")

    same = xp.from_dlpack(library.smooth(x, 0))
    x[0, 0] = 7
    print("The results are right, and the memory is", "shared." if same[0, 0] == 7 else "copied.")
    try:
        library.smooth(x[0, 0, ...], 1)
    except ValueError as error:
        print("A scalar is refused:", error)


if __name__ == "__main__":
    main()
