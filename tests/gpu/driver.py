"""Just enough of CUDA's driver for tests. It serves the real one and its double alike."""

import contextlib
import ctypes
import mmap
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

cuda = ctypes.CDLL("libcuda.so.1")
PORTABLE = 1  # by which the double tells the tests' pinned memory from the library's
HOST_FUNCTION = ctypes.CFUNCTYPE(None, c_void_p)


def call(name, *arguments):
    result = getattr(cuda, name)(*arguments)
    assert result == 0, f"{name} gave {result}"


def use_device(ordinal):
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
    call("cuCtxPushCurrent_v2", context)


class Stream:
    def __init__(self):
        self.handle = c_void_p()
        call("cuStreamCreate", byref(self.handle), 1)
        self.cuda_stream = self.handle.value

    def block(self):
        """Holds up later work, until the returned event is set."""
        go_on = threading.Event()
        self._function = HOST_FUNCTION(lambda _: go_on.wait() and None)
        call("cuLaunchHostFunc", self.handle, self._function, None)
        return go_on

    @contextlib.contextmanager
    def capture(self):
        """In the global mode, as torch.cuda.graph does. It fails if the capture was spoilt."""
        call("cuStreamBeginCapture_v2", self.handle, 0)
        yield
        call("cuStreamEndCapture", self.handle, byref(c_void_p()))

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)


def take_all_memory():
    """As a framework's cache may."""
    for power in range(30, 19, -1):
        while cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(2**power)) == 0:
            pass


class Buffer:
    """An array on the device, with a pinned twin through which tests fill and read it."""

    def __init__(self, stream, shape, dtype=np.float32):
        self.stream = stream
        like = np.empty(shape, dtype)
        self._size = c_size_t(like.nbytes)
        self._twin = np.frombuffer(mmap.mmap(-1, like.nbytes), dtype).reshape(shape)
        self._host = c_void_p(self._twin.ctypes.data)
        self.address = c_uint64()
        call("cuMemHostRegister_v2", self._host, self._size, PORTABLE)
        call("cuMemAlloc_v2", byref(self.address), self._size)
        KEPT.append(self)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": like.shape,
            "typestr": like.dtype.str,
            "data": (self.address.value, False),
            "stream": stream.cuda_stream,
        }

    def put(self, values):
        """Only queues the copy."""
        self._twin[...] = values
        call("cuMemcpyHtoDAsync_v2", self.address, self._host, self._size, self.stream.handle)
        return self

    def free(self):
        call("cuMemFree_v2", self.address)

    def get(self):
        call("cuMemcpyDtoHAsync_v2", self._host, self.address, self._size, self.stream.handle)
        self.stream.synchronize()
        return self._twin.copy()


KEPT = []  # so that no pinned twin is unmapped
