"""A pretend GPU, for `pytest -m accelerator --pretend cuda` or `--pretend mps`.

Every number is still computed by the CPU. A storage is merely noted to be on the device, its tensors say so, and what
the real device would refuse is refused. It knows nothing of real kernels, of memory, or of other processes.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import fastai.torch_core
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
TAKES_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CROSSES_DEVICES = {aten.copy_, aten.set_}


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_there(tensor):
    return tensor.layout == torch.strided and getattr(storage(tensor), "is_there", False)


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


class Kernels(TorchDispatchMode):
    """Sees each operation, backward ones too. It checks the inputs, and puts the results where those are."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.destinations = kind, []

    def making(self, there, make):
        """What `make` gives, with all new tensors on the device or off it."""
        self.destinations.append(there)
        try:
            return make()
        finally:
            self.destinations.pop()

    def check(self, op, args, kwargs, inputs):
        strays = [each for each in inputs if not is_there(each) and each.ndim and each.numel()]
        leads = op.overloadpacket in TAKES_CPU_INDICES or op._schema.is_mutable
        if (strays and op.overloadpacket not in TAKES_CPU_INDICES) or (leads and not is_there(inputs[0])):
            raise RuntimeError(f"{op} got tensors on both {self.kind} and the CPU")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{op} got the CPU's generator for a tensor on {self.kind}")
        if self.kind == "mps" and op.overloadpacket is aten._adaptive_avg_pool2d:
            sides = zip(args[0].shape[-2:], args[1], strict=True)
            if any(side % cells for side, cells in sides):
                raise RuntimeError("MPS pools adaptively only into sizes that divide the input's")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if op.overloadpacket in CROSSES_DEVICES:
                return op(*args, **kwargs)
            inputs = tensors_in(args, kwargs)
            if there := any(map(is_there, inputs)):
                self.check(op, args, kwargs, inputs)
            result = op(*args, **kwargs)
            if self.destinations[-1] if self.destinations else there:
                self.place(tensors_in(result), inputs)
            return result

    def place(self, results, inputs):
        old = {id(storage(each)) for each in inputs}
        for each in results:
            if id(storage(each)) not in old:
                storage(each).is_there = True
            if self.kind == "mps" and each.dtype == torch.float64 and is_there(each):
                raise TypeError("MPS has no float64")


class Transfer(torch.autograd.Function):
    """A copy to the other side, whose gradient comes back."""

    @staticmethod
    def forward(context, tensor, kernels, options):
        context.kernels, context.was_there, context.dtype = kernels, is_there(tensor), tensor.dtype
        return kernels.making(not context.was_there, lambda: tensor.to(**options, copy=True))

    @staticmethod
    def backward(context, gradient):
        return context.kernels.making(context.was_there, lambda: gradient.to(context.dtype, copy=True)), None, None


class Surface(TorchFunctionMode):
    """Sees each call from Python. It answers where a tensor is, and turns the device's name into a note."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels, self.device = kernels, torch.device(kernels.kind, 0)
        facts = {"device": self.device, "is_cpu": False, f"is_{kernels.kind}": True}
        self.facts = {getattr(Tensor, name).__get__: value for name, value in facts.items()}

    def kind_of(self, device):
        return self.device.type if isinstance(device, int) else torch.device(device).type

    def moved(self, tensor, *args, copy=False, non_blocking=False, **options):
        kind = self.device.type if is_there(tensor) else tensor.device.type
        for each in [*args, options.pop("device", None), options.pop("dtype", None)]:
            if isinstance(each, Tensor):
                kind, options["dtype"] = self.device.type if is_there(each) else each.device.type, each.dtype
            elif isinstance(each, torch.dtype):
                options["dtype"] = each
            elif each is not None and not isinstance(each, bool):
                kind = self.kind_of(each)
        if kind == "meta":
            return tensor.to("meta", **options)
        if (kind == self.device.type) == is_there(tensor):
            return tensor.to(**options, copy=copy)
        return Transfer.apply(tensor.as_subclass(Tensor), self.kernels, options).as_subclass(kind_of_tensor(tensor))

    def made(self, function, args, kwargs):
        there = self.kind_of(kwargs["device"]) == self.device.type
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"{function.__name__} got the CPU's generator for a tensor on {self.device}")
        result = self.kernels.making(there, lambda: function(*args, **kwargs | {"device": "cpu"}))
        return result if is_there(result) == there else self.kernels.making(there, result.clone)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            return self.facts[function] if function in self.facts and is_there(args[0]) else function(*args)
        if name in ("to", "type_as"):
            return self.moved(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self.moved(args[0], name)
        if name in ("numpy", "__array__") and is_there(args[0]):
            raise TypeError(f"A tensor on {self.device} cannot become an array")
        if name == "_parse_to":  # by which a module learns where to go
            device, *others = function(*args, **kwargs)
            return self.device if any(map(is_there, tensors_in(args, kwargs))) else device, *others
        if kwargs.get("device") is not None and self.kind_of(kwargs["device"]) != "meta":
            return self.made(function, args, kwargs)
        result = function(*args, **kwargs)
        if name in ("__deepcopy__", "new", "new_tensor") and is_there(args[0]):  # these go round the dispatcher
            storage(result).is_there = True
        return result


def kind_of_tensor(tensor):
    return Tensor if isinstance(tensor, torch.nn.Parameter) else type(tensor)


def _chosen_device(use=-1):
    """Runs as fastai's `default_device`, with that module's names, since many modules hold the function itself."""
    if use != -1:
        defaults.use_cuda = use  # noqa: F821
    return torch.device("cpu") if defaults.use_cuda is False else PRETENDED  # noqa: F821


def _outside(function):
    """Tracing has modes of its own."""

    def traced(*args, **kwargs):
        with _disable_current_modes(), _pop_mode_temporarily():
            return function(*args, **kwargs)

    return traced


@contextmanager
def pretending(kind):
    """Within, fastai's default device is a T4 if `kind` is "cuda", and a Mac's GPU if it is "mps"."""
    kernels, library, autocast = Kernels(kind), getattr(torch, kind), torch.autocast.__init__
    stand_ins = [
        (fastai.torch_core, "PRETENDED", torch.device(kind, 0)),
        (torch.backends.mps, "is_available", lambda: kind == "mps"),
        (library, "get_rng_state", lambda *_: torch.zeros(16, dtype=torch.uint8)),
        (library, "set_rng_state", lambda *_: None),
        (library, "synchronize", lambda *_: None),
        (torch.cuda, "get_device_capability", lambda *_: (7, 5)),
        (torch.autocast, "__init__", lambda self, device_type, *args, **more: autocast(self, "cpu", *args, **more)),
        (torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None),
        (torch.onnx, "export", _outside(torch.onnx.export)),
    ]
    with ExitStack() as stack:
        for owner, name, value in stand_ins:
            stack.enter_context(patch.object(owner, name, value, create=True))
        chooser = fastai.torch_core.default_device
        stack.callback(setattr, chooser, "__code__", chooser.__code__)
        chooser.__code__ = _chosen_device.__code__
        stack.enter_context(Surface(kernels))
        stack.enter_context(kernels)
        yield
