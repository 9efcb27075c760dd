"""A second PyTorch device on a machine with no GPU: the CPU's arithmetic, with CUDA's rules for mixing."""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

OTHER = "meta"  # the one other name that autograd takes with no driver
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Moved(torch.Tensor):
    is_meta = False  # it has values, which load_state_dict must know
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        moved = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=OTHER
        )
        moved.on_cpu = values
        return moved

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _tensors(*arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def _run(operation, args, kwargs):
    tensors, target = _tensors(args, kwargs), kwargs.get("device")
    moved = any(isinstance(tensor, Moved) for tensor in tensors)
    if not moved and str(target) != OTHER:
        return operation(*args, **kwargs)
    # CUDA takes scalars and indices from the CPU, and copies either way.
    checked = _tensors(args[0], args[2:]) if operation.overloadpacket in _INDEXING else tensors
    if moved and operation is not aten.copy_.default and any(t.is_cpu and t.ndim for t in checked):
        raise RuntimeError(f"{operation} got tensors on two devices")
    own_args, own_kwargs = tree_map_only(Moved, lambda tensor: tensor.on_cpu, (args, kwargs))
    result = operation(*own_args, **own_kwargs | ({"device": torch.device("cpu")} if target else {}))
    if target and str(target) != OTHER:
        return result
    given = {id(getattr(tensor, "on_cpu", tensor)): tensor for tensor in tensors}  # for work in place
    return tree_map_only(torch.Tensor, lambda t: given[id(t)] if id(t) in given else Moved(t), result)


class _Moving(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


@contextmanager
def other_device():
    with pytest.MonkeyPatch.context() as patch, _Moving():
        patch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_: None)
        yield
