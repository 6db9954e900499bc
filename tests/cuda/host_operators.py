"""Gives values to the simulated devices' tensors, by running PyTorch's CPU kernels on their memory.

The library then takes its CUDA branches on PyTorch's real CUDA allocator, and an operator that
mixes devices fails as on a GPU. No CUDA kernel runs. As a pytest plugin, it covers every test.
"""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.attention import varlen_operators
from trainer_rank.head import reference

aten = torch.ops.aten
CPU = torch.device("cpu")

_NO_KERNEL = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten._unsafe_view}
_NO_KERNEL |= {aten.new_empty_strided, aten.set_, aten.resize_, aten.record_stream}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class HostOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # or the self-check takes this for the user's code
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        packet = operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        on_cuda = [tensor for tensor in tensors if tensor.is_cuda]
        device = kwargs.get("device") or (on_cuda[0].device if on_cuda else CPU)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if is_view or packet in _NO_KERNEL or not (on_cuda or device.type == "cuda"):
            return operator(*args, **kwargs)
        may_mix = packet is aten.copy_ or (packet in _INDEXING and args[0].is_cuda)
        if len({t.device for t in tensors if t.is_cuda or t.ndim}) > 1 and not may_mix:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")

        originals = {}

        def to_host(value):
            if isinstance(value, torch.device):
                return CPU
            if isinstance(value, torch.Generator):
                return None
            if not torch.is_tensor(value):
                return value
            alias = _alias(value) if value.is_cuda else value
            originals[id(alias)] = value
            return alias

        def to_device(value):
            if not torch.is_tensor(value) or id(value) in originals:
                return originals.get(id(value), value)
            if device.type == "cpu":
                return value
            result = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )
            _alias(result).copy_(value)
            return result

        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        kernel = _CUDA_ONLY.get(operator) or _CUDA_ONLY.get(packet, operator)
        if operator.namespace == "trainer_rank":
            kernel = getattr(reference, packet.__name__)
        with _randomness(operator, kwargs.get("generator")):
            result = kernel(*host_args, **host_kwargs)
        return tree_map(to_device, result)


def _alias(tensor):
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def _randomness(operator, generator):
    """Random numbers follow the CUDA generator's state, and leave the host's alone."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        yield
        return
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(
            hash((generator.initial_seed(), generator.get_offset()))
        )
        generator.set_offset(generator.get_offset() + 4)
        yield


def _flash(q, k, v, _dropout=0.0, causal=False, _debug=False, *, scale=None, mask=None):
    operator = aten._scaled_dot_product_flash_attention_for_cpu
    out, log_sum = operator(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    unread = [torch.zeros((), dtype=torch.int64) for _ in range(3)]
    return out, log_sum.contiguous(), None, None, q.shape[2], k.shape[2], *unread


def _flash_backward(grad, q, k, v, out, log_sum, *rest, scale=None, mask=None):
    operator = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return operator(grad, q, k, v, out, log_sum, 0.0, rest[5], attn_mask=mask, scale=scale)


def _efficient(q, k, v, mask, _log_sum, _dropout=0.0, causal=False, *, scale=None):
    out, log_sum, *_, seed, offset, _ = _flash(q, k, v, 0.0, causal, scale=scale, mask=mask)
    return out, F.pad(log_sum, (0, -q.shape[2] % 32)), seed, offset


def _efficient_backward(grad, q, k, v, mask, out, log_sum, *rest, scale=None):
    assert log_sum.shape[2] % 32 == 0
    causal, log_sum = len(rest) > 4 and rest[4], log_sum[..., : q.shape[2]]
    return *_flash_backward(
        grad, q, k, v, out, log_sum, *[causal] * 6, scale=scale, mask=mask
    ), None


def _wide_product(*args, **kwargs):
    *operands, dtype = args
    if len(operands) == 2:
        return torch.mm(*(operand.to(dtype) for operand in operands), **kwargs)
    return torch.addmm(*(operand.to(dtype) for operand in operands), **kwargs)


_CUDA_ONLY = {
    **{getattr(aten, name): kernel for name, kernel in varlen_operators.KERNELS.items()},
    aten._scaled_dot_product_flash_attention: _flash,
    aten._scaled_dot_product_flash_attention_backward: _flash_backward,
    aten._scaled_dot_product_efficient_attention: _efficient,
    aten._scaled_dot_product_efficient_attention_backward: _efficient_backward,
    aten._log_softmax: lambda x, dim, widen: (x.float() if widen else x).log_softmax(dim),
    aten.histc: lambda x, *args: x.float().histc(*args).to(x.dtype),
    aten._softmax: lambda x, dim, widen: (x.float() if widen else x).softmax(dim),
    **dict.fromkeys((aten.mm.dtype, aten.mm.dtype_out), _wide_product),
    **dict.fromkeys((aten.addmm.dtype, aten.addmm.dtype_out), _wide_product),
}


@pytest.fixture(autouse=True)
def _host_operators():
    with HostOperators():
        yield
