"""Fused attention. Layouts: B batch, S sequence, N heads, D head size, H = N * D, T all tokens."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import derivative, like, operator, optional_tensors

_UNLIMITED = 2**31 - 1
_TRAINING_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_MASKS = optional_tensors("pse padding_mask atten_mask")
_WINDOW = f"int pre_tockens={_UNLIMITED}, int next_tockens={_UNLIMITED}, int inner_precise=0"
_MODES = """int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None"""
_LENGTHS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_INPUTS = "Tensor query, Tensor key, Tensor value"
_FORWARD = f"""{_INPUTS}, int head_num, str input_layout, {_MASKS}, float scale=1.,
    float keep_prob=1., {_WINDOW}"""


def _sizes(tensor: Tensor, layout: str, heads: int) -> dict[str, Any]:
    if tensor.dim() != len(layout):
        raise RuntimeError(
            f"the layout {layout} needs {len(layout)} dimensions, not {tensor.dim()}"
        )
    sizes = dict(zip(layout, tensor.shape, strict=True))
    if "H" in sizes:
        if sizes["H"] % heads:
            raise RuntimeError(f"{heads} heads do not divide the hidden size {sizes['H']}")
        sizes.update(N=heads, D=sizes["H"] // heads)
    return sizes


def _output(
    query: Tensor, sizes: dict[str, Any], layout: str, head_size: Any, dtype: Any = None
) -> Tensor:
    sizes = {**sizes, "D": head_size, "H": sizes["N"] * head_size}
    return query.new_empty([sizes[letter] for letter in layout], dtype=dtype)


def _training_outputs(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str
) -> list[Tensor]:
    layout = layout.upper()
    if layout not in _TRAINING_LAYOUTS:
        raise RuntimeError(
            f"input_layout must be one of {', '.join(_TRAINING_LAYOUTS)}, not {layout}"
        )
    sizes = _sizes(query, layout, heads)
    # Key and value have the same heads, which may be fewer than the query's.
    output = _output(query, sizes, layout, sizes["D"] * value.shape[-1] // key.shape[-1])
    rows = [sizes[letter] for letter in ("TN" if layout == "TND" else "BNS")]
    statistics = [query.new_empty([*rows, 8], dtype=torch.float32) for _ in range(2)]
    return [output, *statistics, query.new_empty([0])]


@operator(
    f"""npu_fusion_attention({_FORWARD}, {_LENGTHS}, {_MODES}, Tensor? dropout_mask=None,
    int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"""
)
def _fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *_: Any
) -> Any:
    return (*_training_outputs(query, key, value, heads, layout), 0, 0, 0)


@operator(
    f"""npu_fusion_attention_v3({_FORWARD}, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None,
    Tensor? actual_seq_kvlen=None, {_MODES}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"""
)
def _fusion_attention_v3(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *_: Any
) -> Any:
    seed, offset = (query.new_empty([1], dtype=torch.int64) for _ in range(2))
    return (*_training_outputs(query, key, value, heads, layout), seed, offset)


@operator(
    f"""npu_fusion_attention_grad({_INPUTS}, Tensor dy, int head_num, str input_layout, *, {_MASKS},
    {optional_tensors("softmax_max softmax_sum softmax_in attention_in")}, float scale_value=1.,
    float keep_prob=1., {_WINDOW}, int seed=0, int offset=0, int numels=0, {_LENGTHS}, {_MODES})
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    f"""npu_fusion_attention_grad_v3({_INPUTS}, Tensor dy, int head_num, str input_layout, *,
    {_MASKS}, {optional_tensors("softmax_max softmax_sum softmax_in attention_in")},
    float scale_value=1., float keep_prob=1., {_WINDOW}, {optional_tensors("seed offset")},
    SymInt[]? prefix=None, {optional_tensors("actual_seq_qlen actual_seq_kvlen")}, {_MODES})
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
)
def _fusion_attention_grad(query: Tensor, key: Tensor, value: Tensor, *_: Any, **named: Any) -> Any:
    inputs = (query, key, value, named.get("pse"), named.get("sink"))
    return tuple(query.new_empty([0]) if tensor is None else like(tensor) for tensor in inputs)


for _version in ("", "_v3"):
    derivative(
        f"npu_fusion_attention{_version}",
        f"npu_fusion_attention_grad{_version}",
        "query key value pse sink",
        attention_in=0,
        softmax_max=1,
        softmax_sum=2,
        softmax_in=3,
    )


def _inference_dtype(query: Tensor, named: dict[str, Any]) -> Any:
    if named.get("quant_scale2") is not None:
        return torch.int8
    return torch.float16 if query.dtype == torch.int8 else query.dtype


def _layouts(named: dict[str, Any]) -> tuple[str, str]:
    """X_Y reads X and writes Y."""
    given, _, written = named.get("input_layout", "BSH").partition("_")
    return given, written or given


@operator(
    f"""npu_prompt_flash_attention({_INPUTS}, *,
    {optional_tensors("padding_mask atten_mask pse_shift")},
    int[]? actual_seq_lengths=None,
    {optional_tensors("deq_scale1 quant_scale1 deq_scale2 quant_scale2 quant_offset2")},
    int num_heads=1, float scale_value=1.0, int pre_tokens={_UNLIMITED}, int next_tokens=0,
    str input_layout="BSH", int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None,
    int sparse_mode=0) -> Tensor""",
    f"""npu_incre_flash_attention({_INPUTS}, *,
    {optional_tensors("padding_mask atten_mask pse_shift")},
    SymInt[]? actual_seq_lengths=None,
    {optional_tensors("antiquant_scale antiquant_offset block_table")},
    {optional_tensors("dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2")},
    Tensor? kv_padding_size=None, int num_heads=1, float scale_value=1.0, str input_layout="BSH",
    int num_key_value_heads=0, int block_size=0, int inner_precise=1) -> Tensor""",
)
def _flash_attention(query: Tensor, _key: Tensor, _value: Tensor, **named: Any) -> Tensor:
    given, written = _layouts(named)
    sizes = _sizes(query, given, named.get("num_heads", 1))
    return _output(query, sizes, written, sizes["D"], _inference_dtype(query, named))


_INFERENCE_TENSORS = optional_tensors(
    """dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale
    antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale
    value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix
    value_shared_prefix query_rope key_rope key_rope_antiquant_scale pse_shift atten_mask"""
)


@operator(
    f"""npu_fused_infer_attention_score({_INPUTS}, *, {_INFERENCE_TENSORS},
    SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,
    SymInt[]? actual_shared_prefix_len=None, int num_heads=1, float scale=1.0,
    int pre_tokens={_UNLIMITED}, int next_tokens={_UNLIMITED}, str input_layout="BSH",
    int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0,
    int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,
    bool softmax_lse_flag=False) -> (Tensor, Tensor)"""
)
def _infer_attention_score(query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Any:
    given, written = _layouts(named)
    sizes = _sizes(query, given, named.get("num_heads", 1))
    # This holds for a paged cache too, whatever its layout.
    head_size = sizes["D"] * value.numel() // key.numel() if key.numel() else sizes["D"]
    rows = [sizes[letter] for letter in ("TN" if "T" in given else "BNS")]
    lse = query.new_empty([*rows, 1] if named.get("softmax_lse_flag") else [0], dtype=torch.float32)
    return _output(query, sizes, written, head_size, _inference_dtype(query, named)), lse
