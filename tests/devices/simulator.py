"""An accelerator whose tensors live on the CPU but keep a GPU's rules. It cannot be undone, so use a new process."""

import ctypes
import gc
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# torch's native_functions.yaml lists no MPS kernel for these.
MISSING_ON_MPS = {aten.take}


class Rules:
    """Says which device is simulated. MPS has all of CUDA's rules, and lacks float64 and some operators."""

    is_mps = False


class Transfers:
    """Counts what would stall a real device, by kind and by the line of nncov that caused it.

    An "upload" is a copy to the device. A "wait" is a copy from it, or an operator that has to read its values.
    """

    counts = None  # Set this to a Counter to start counting.

    @classmethod
    def note(cls, kind):
        if cls.counts is not None:
            own = [frame for frame in traceback.extract_stack() if "nncov" in Path(frame.filename).parent.parts[-3:]]
            cls.counts[kind, f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""] += 1

    @classmethod
    def during(cls, work):
        """Return the counts of one call."""
        cls.counts = counts = Counter()
        try:
            work()
        finally:
            cls.counts = None
        return counts


class DeviceTensor(torch.Tensor):
    """Claims to be on the device, and keeps its values in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, stored):
        refuse_float64([stored])
        layout = {"strides": stored.stride(), "storage_offset": stored.storage_offset(), "dtype": stored.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, stored.shape, device=f"{NAME}:0", **layout)
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run_on_cpu(func, args, kwargs or {})

    def tolist(self):
        Transfers.note("wait")
        return self.stored.tolist()

    def untyped_storage(self):
        return self.stored.untyped_storage()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the device has to be moved to the CPU before .numpy().")
        Transfers.note("wait")
        return self.stored.numpy().copy()


class Factories(TorchDispatchMode):
    """Also sees the calls that have no device tensor yet, such as torch.zeros(device=...)."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run_on_cpu(func, args, kwargs or {})


def refuse_float64(tensors):
    if Rules.is_mps and any(tensor.dtype == torch.float64 for tensor in tensors):
        raise TypeError("The MPS framework doesn't support float64.")


def note_transfers(func, args, tensors, ends_on_device):
    operator = func.overloadpacket
    if operator in COPIES:
        starts_on_device = isinstance(tensors[-1], DeviceTensor)
        if operator is aten.copy_:
            ends_on_device = isinstance(tensors[0], DeviceTensor)
        if starts_on_device != ends_on_device:
            Transfers.note("upload" if ends_on_device else "wait")
    elif operator in INDEXING:
        for index in filter(torch.is_tensor, args[1]):
            if not isinstance(index, DeviceTensor):
                Transfers.note("upload")
            elif index.dtype == torch.bool:
                Transfers.note("wait")
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
        Transfers.note("wait")


def run_on_cpu(func, args, kwargs):
    """Check an operator's arguments against the rules, and run it on the stored tensors."""
    operator = func.overloadpacket
    if operator is aten.to:  # It arrives whole from inside another mode, with its device among `args`.
        with Factories():
            return func.decompose(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = {id(x.stored): x for x in tensors if isinstance(x, DeviceTensor)}
    target = kwargs.get("device")
    ends_on_device = bool(on_device) if target is None else target.type == NAME
    if not on_device and not ends_on_device:
        return func(*args, **kwargs)

    # Copies may cross over, and a tensor on the device may be indexed from the CPU, but not the reverse.
    checked = [args[0], *args[2:3]] if operator in INDEXING else tensors
    if on_device and operator not in COPIES and any(not isinstance(x, DeviceTensor) and x.ndim for x in checked):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
    if ends_on_device and kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} was given a CPU generator for a tensor on the device.")
    if Rules.is_mps and operator in MISSING_ON_MPS:
        raise NotImplementedError(f"The operator {func} is not currently implemented for the MPS device.")

    note_transfers(func, args, tensors, ends_on_device)
    if torch.Tag.inplace_view in func.tags:  # An operator such as transpose_ changes the wrapper's shape too.
        with no_dispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
            func(*args, **kwargs)
    args, kwargs = tree_map_only(DeviceTensor, lambda x: x.stored, (args, kwargs))
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    output = func(*args, **kwargs)
    if operator in COPIES:  # A copy that converts to or from float64 may do so on the device.
        refuse_float64([*tensors, output])
    if not ends_on_device or (operator is aten.copy_ and id(output) not in on_device):
        return output
    return tree_map_only(torch.Tensor, lambda x: on_device[id(x)] if id(x) in on_device else DeviceTensor(x), output)


class Backend(_DummyBackendModule):
    manual_seed = staticmethod(torch.default_generator.manual_seed)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))


class DeviceType(str):
    """torch lets no backend take the name 'mps', so under MPS's rules this device's type compares equal to it."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str(other) == NAME or (Rules.is_mps and str(other) == "mps")

    def __ne__(self, other):
        return not self == other


def allocate(*args, dtype=None, **_):
    return DeviceTensor(torch.empty_strided(*args, dtype=dtype))


def copy_to_device(source, target, *_):
    Transfers.note("upload")
    target.stored.copy_(source)
    return target


def in_one_thread(backward):
    """Keep a backward pass out of the device's own thread, where an error would end the process."""

    def run(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return backward(*args, **kwargs)

    return run


def install():
    """Register the device, before any backward pass, and return it."""
    _setup_privateuseone_for_python_backend(NAME, Backend())
    # torch.tensor(..., device=...) goes past every mode, straight to these two kernels.
    Backend.kernels = torch.library.Library("aten", "IMPL")
    Backend.kernels.impl("empty_strided", allocate, "PrivateUse1")
    Backend.kernels.impl("_copy_from", copy_to_device, "PrivateUse1")

    attributes = gc.get_referents(torch.device.__dict__)[0]
    real_type = attributes["type"].__get__
    attributes["type"] = property(lambda device: DeviceType(NAME) if real_type(device) == NAME else real_type(device))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))
    torch.autograd.grad = in_one_thread(torch.autograd.grad)
    torch.autograd.backward = in_one_thread(torch.autograd.backward)
    return torch.device(NAME, 0)
