"""flex_attention and its block masks, with the buffers that Inductor's kernels for them take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dryrun import runs
from dryrun.patching import ACCURACY, Rebuild, Wrap, Wrapper
from dryrun.pytorch import launches, native

_VALIDATE = "torch.nn.attention.flex_attention:_validate_device"
# The last CANN whose torch_npu keeps NPU tensors out.
_LAST_CANN_WITHOUT = 9.1
_SMALLEST_HEAD = 16


def fuse(graph: fx.GraphModule) -> None:
    """Rewrites a graph that is bound for Inductor, and the graphs inside it."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule) and _fuse_attention(module) + _fuse_masks(module):
            module.recompile()


def _fuse_attention(module: fx.GraphModule) -> int:
    operator = getattr(torch.ops.higher_order, "flex_attention", None)
    nodes = [
        node
        for node in module.graph.nodes
        if node.target is operator and _is_plain_card_tensor(node.meta["example_value"][0])
    ]
    for node in nodes:
        node.args = (len(node.meta["example_value"]), *node.args)
        node.target = _fused_attention
    return len(nodes)


def _is_plain_card_tensor(example: Tensor) -> bool:
    return example.device.type == native.device_type and not hasattr(example, "__tensor_flatten__")


def _fused_attention(
    outputs: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _score_mod: Any,
    _block_mask: Any,
    _scale: float,
    options: dict[str, Any],
    captured: Sequence[Any] = (),
    _captured_by_mask: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    if query.is_cuda and min(query.size(-1), value.size(-1)) < _SMALLEST_HEAD:
        raise NotImplementedError(
            f"compiled flex_attention needs heads of at least {_SMALLEST_HEAD} elements, and got "
            f"{query.size(-1)} and {value.size(-1)}; pad them"
        )
    if _follows_autocast():
        dtype = torch.get_autocast_dtype(native.device_type)
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    apply: Callable[..., tuple[Tensor, ...]] = _FusedAttention.apply
    return apply(options, query, key, value, *captured)[:outputs]


def _follows_autocast() -> bool:
    """Older releases have no rule for it. torch_npu brings its own."""
    kernels = torch.ops.higher_order.flex_attention.py_kernels
    return torch.is_autocast_enabled(native.device_type) and (
        native.device_type == "npu" or any(key.name == "AutocastCUDA" for key in kernels)
    )


def _laid_out_like(tensor: Tensor, *shape: int) -> Tensor:
    order = sorted(range(3), key=lambda dim: -tensor.stride(dim))
    return torch.empty_permuted(shape, [*order, 3], dtype=tensor.dtype, device=tensor.device)


def _allows_decoding_kernel(options: dict[str, Any]) -> bool:
    return options.get("BACKEND", "AUTO") in ("AUTO", "TRITON_DECODE") and not (
        options.get("FORCE_USE_FLEX_ATTENTION") or options.get("OUTPUT_MAX")
    )


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor, *captured: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = query.shape[:3]
        logsumexp, maxima = (query.new_empty(rows, dtype=torch.float32) for _ in range(2))
        output = _laid_out_like(query, *rows, value.size(3))
        launches.launch_attention(
            "flex_attention",
            (query, key, value),
            (output, logsumexp, maxima),
            may_decode=_allows_decoding_kernel(options),
            num_splits=options.get("SPLIT_KV", 0),
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(maxima)
        tensors = [item if isinstance(item, Tensor) else None for item in captured]
        ctx.save_for_backward(query, key, value, output, logsumexp, *tensors)
        return output, logsumexp, maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value, output, _logsumexp, *captured = ctx.saved_tensors
        # A compiled graph takes dense gradients, and that of a sum is one expanded number.
        if gradient is None or 0 in gradient.stride():
            gradient = torch.zeros_like(output)
        inputs = (query, key, value)
        gradients = [_laid_out_like(one, query.size(0), *one.shape[1:]) for one in inputs]
        sums = {
            index: torch.zeros_like(tensor, dtype=torch.float32)
            for index, tensor in enumerate(captured)
            if ctx.needs_input_grad[4 + index]
        }
        launches.launch_attention("flex_attention_backward", inputs, [*gradients, *sums.values()])
        # Autograd sums over a batch that the keys lack, and casts the sums.
        return None, *gradients, *map(sums.get, range(len(captured)))


def _fuse_masks(module: fx.GraphModule) -> int:
    """Inductor counts each block's entries without storing the mask, so it is made on `meta`."""
    fused = 0
    region: list[fx.Node] = []
    for node in list(module.graph.nodes):
        stack = node.meta.get("stack_trace") or ""
        if ", in create_block_mask\n" not in stack:
            continue
        if region or ", in create_mask\n" in stack:
            region.append(node)
        if region and node.target == "sum" and ", in _convert_mask_to_block_mask\n" in stack:
            if _is_plain_card_tensor(node.meta["example_value"]):
                _run_on_meta(module.graph, region)
                fused += 1
            region = []
    return fused


def _run_on_meta(graph: fx.Graph, region: list[fx.Node]) -> None:
    for node in region:
        if node.op in ("placeholder", "get_attr"):
            continue
        if "device" in node.kwargs:
            node.update_kwarg("device", "meta")
        for source in node.all_input_nodes:
            if source not in region or source.op in ("placeholder", "get_attr"):
                with graph.inserting_before(node):
                    node.replace_input_with(source, graph.call_function(_to_meta, (source,)))
    last = region[-1]
    with graph.inserting_after(last):
        counts = graph.call_function(_block_counts, (last, last.meta["example_value"].device))
    last.replace_all_uses_with(counts, lambda user: user is not counts)


def _to_meta(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value


def _block_counts(like: Tensor, device: torch.device) -> Tensor:
    counts = torch.empty_like(like, device=device)
    launches.launch("flex_block_counts", [], [counts])
    return counts


def _run_unfused(original: Wrapper, query: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if query.device.type == native.device_type:
        runs.current().warn(
            "unfused_flex_attention",
            "flex_attention ran outside torch.compile's default backend, so it stored every "
            "score, as it would on a card. `torch.compile(flex_attention)` stores none.",
        )
    return original(query, *args, **kwargs)


def _deciding_for_npu(validate: Wrapper) -> Wrapper:
    """Dynamo traces the result, which therefore cannot look at the run."""
    accepted = runs.current().profile.software.cann > _LAST_CANN_WITHOUT

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "npu":
            validate(query, key, value)
        elif not accepted:
            raise ValueError(
                "FlexAttention is only supported on CUDA, CPU or HPU devices. Found input tensors "
                "on npu device. torch_npu has it only after release 26.1; use "
                "scaled_dot_product_attention or torch_npu.npu_fusion_attention."
            )

    return validate_device


PATCHES = [
    Wrap(ACCURACY, "torch._higher_order_ops.flex_attention:math_attention", _run_unfused),
    Rebuild(
        ACCURACY,
        _VALIDATE,
        _deciding_for_npu,
        when=runs.on_npu,
    ),
]
