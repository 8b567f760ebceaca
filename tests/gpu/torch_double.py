"""A stand-in for torch.cuda, for a build of torch that has none: the device type "standin".

Its tensors' memory and its streams are those of the CUDA double, so the host cannot read the one,
and the other runs late. An operator copies its arguments to the host, runs there, and queues the
copies back. Unlike CUDA, it has no pinned memory, no sparse tensors, no futures that order
streams, and no storage that can be resized. Moving a model there unties its tied weights.
"""

import collections
import contextlib
import ctypes
import os
import threading
import types
import weakref
from ctypes import byref, c_size_t, c_void_p

import torch
from reknit.torch.backend import context as backend_context
from reknit.torch.backend import gpu
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

TYPE = "standin"
LAG = 3000  # microseconds
PORTABLE = 1  # as in driver.py
DLPACK_EXTENSION = 12  # the device type that torch reads as PrivateUse1
VIEWS = ("as_strided", "view", "_reshape_alias", "unfold")

cuda = ctypes.CDLL("libcuda.so.1")
ctypes.CDLL(os.environ["REKNIT_NCCL_LIBRARY"])  # as importing a torch with CUDA does
context = c_void_p()
# By their cause: the waits that a real GPU would need, less those that only this module does.
waits = collections.Counter()
current = threading.local()
generator = torch.Generator()


def call(name, *arguments):
    assert cuda.cuCtxPushCurrent_v2(context) == 0
    status = getattr(cuda, name)(*arguments)
    assert cuda.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
    assert status == 0, f"{name} gave {status}"


class Stream:
    def __init__(self, priority=0, *, default=False):
        self.handle = c_void_p()
        if not default:
            call("cuStreamCreate", byref(self.handle), 1)
        self.cuda_stream = self.handle.value or 0
        self._in_use = collections.deque()
        self._lock = threading.RLock()

    def synchronize(self):
        waits["synchronize"] += 1
        self._drain()

    def _drain(self):
        with self._lock:
            waits["own"] -= threading.current_thread() is threading.main_thread()
            call("cuStreamSynchronize", self.handle)
            while self._in_use:
                call("cuMemHostUnregister", c_void_p(self._in_use[0].data_ptr()))
                self._in_use.popleft()

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        event.synchronize()

    wait_stream = wait_event

    def read(self, storage):
        host = torch.UntypedStorage(storage.nbytes())
        self._copy("cuMemcpyDtoHAsync_v2", host, storage, host)
        self._drain()
        return host

    def write(self, storage, host):
        if self.cuda_stream:  # so that a call that follows the wrong stream reads rubbish
            call("cuLaunchHostFunc", self.handle, ctypes.CDLL(None).usleep, c_void_p(LAG))
        host = host.clone()
        self._copy("cuMemcpyHtoDAsync_v2", storage, host, host)

    def _copy(self, name, to, source, host):
        size = c_size_t(host.nbytes())
        with self._lock:
            call("cuMemHostRegister_v2", c_void_p(host.data_ptr()), size, PORTABLE)
            call(name, c_void_p(to.data_ptr()), c_void_p(source.data_ptr()), size, self.handle)
            self._in_use.append(host)


class Event:
    """Waiting for it blocks the host, until its stream is idle."""

    def __init__(self, stream=None):
        self._stream = stream

    def record(self, stream=None):
        self._stream = stream or current_stream()

    def synchronize(self):
        if self._stream:
            self._stream.synchronize()


DEFAULT_STREAM = Stream(default=True)


def current_stream(device=None):
    return getattr(current, "stream", DEFAULT_STREAM)


@contextlib.contextmanager
def stream(chosen):
    previous, current.stream = current_stream(), chosen
    try:
        yield
    finally:
        current.stream = previous


def allocate(size):
    """Bytes. Only DLPack lets Python put a tensor of another device over a given address."""
    address = c_void_p()
    call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
    block = (ctypes.c_char * max(size, 1)).from_address(address.value)
    weakref.finalize(block, call, "cuMemFree_v2", address).atexit = False
    capsule = torch.to_dlpack(torch.frombuffer(block, dtype=torch.uint8))
    open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    described = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int.from_address(described + ctypes.sizeof(c_void_p)).value = DLPACK_EXTENSION
    return torch.from_dlpack(capsule)


def like(model):
    size = model.untyped_storage().nbytes()
    flat = allocate(size or model.element_size()).view(model.dtype)
    return flat.as_strided(model.shape, model.stride(), model.storage_offset())


def empty(operator):
    def make(*arguments, device=None, pin_memory=None, **options):
        return like(operator(*arguments, device="meta", **options))

    return make


def view(operator):
    """The CPU's kernel only describes memory."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *arguments: operator.redispatch(keys, *arguments)


def run_on_host(operator, *arguments, **options):
    queue, storages, originals = current_stream(), {}, {}

    def fetch(tensor):
        if tensor.is_cpu:
            return tensor
        storage = tensor.untyped_storage()
        if storage not in storages:
            storages[storage] = queue.read(storage)
        twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
        twin.set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        originals[twin] = tensor
        return twin

    def send(result):
        if result in originals:
            return originals[result]
        made = like(result)
        if result.numel():
            queue.write(made.untyped_storage(), result.untyped_storage())
        return made

    def write_back(tensor):
        twin = next(twin for twin, original in originals.items() if original is tensor)
        if twin.shape != tensor.shape:  # an `out` argument, which the operator has resized
            tensor.data = like(twin)
        if twin.numel():
            queue.write(tensor.untyped_storage(), twin.untyped_storage())

    waits["item"] += operator is torch.ops.aten._local_scalar_dense.default
    schema = operator._schema.arguments
    named = dict(zip((each.name for each in schema), arguments, strict=False)) | options
    if "generator" in (each.name for each in schema):
        options["generator"] = generator
    arguments, options = tree_map_only(torch.Tensor, fetch, (arguments, options))
    results = operator(*arguments, **options)
    for each in schema:
        if each.alias_info and each.alias_info.is_write:
            for tensor in tree_leaves(named[each.name]):
                if not tensor.is_cpu:
                    write_back(tensor)
    return tree_map_only(torch.Tensor, send, results) if originals else results


def tally():
    """The host's waits, the bytes that Reknit's streams have copied, and the memory in use."""
    waited, copied, allocated = (ctypes.c_uint64 * 3).in_dll(cuda, "double_counted")
    return {"waits": waited + waits.total(), "copied": copied, "memory": allocated}


def copy_from(source, to, non_blocking=False):
    waits["copy"] += to.is_cpu
    with torch.no_grad():
        run_on_host(torch.ops.aten.copy_.default, to, source)
    return to


def install():
    """Returns the device, which reknit.torch now takes for CUDA's."""
    assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    module = types.SimpleNamespace(
        Stream=Stream,
        Event=Event,
        stream=stream,
        current_stream=current_stream,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=contextlib.nullcontext,
        set_device=lambda device: None,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
    )
    _setup_privateuseone_for_python_backend(TYPE, module)
    aten = torch.ops.aten
    module.libraries = everything, some = [torch.library.Library(n, "IMPL") for n in ("_", "aten")]
    everything.fallback(run_on_host, "PrivateUse1")
    some.impl("empty.memory_format", empty(aten.empty.memory_format), "PrivateUse1")
    some.impl("empty_strided", empty(aten.empty_strided.default), "PrivateUse1")
    some.impl("_copy_from", copy_from, "PrivateUse1")
    for name in VIEWS:
        some.impl(name, view(getattr(aten, name).default), "PrivateUse1")
    for each in (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset):
        some.impl(each, view(each), "PrivateUse1")
    gpu.TYPE = TYPE
    gpu.pinned = lambda shape, dtype: torch.empty(shape, dtype=dtype, device="cpu")
    backend_context.Future = lambda devices=(): torch.futures.Future()
    _fsdp_param.free_storage = lambda tensor: None
    return torch.device(TYPE, 0)
