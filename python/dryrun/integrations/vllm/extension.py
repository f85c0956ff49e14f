"""Stands in for what vllm-ascend compiles against CANN, and for the packages that it imports.

Its operators for dense and expert layers are builds of CANN's own kernels, so each is sent to
torch_npu's operator for that kernel. Any other raises an error that names it.
"""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from dryrun import runs
from dryrun.patching import ACCURACY, Hook, Wrap, Wrapper, apply
from dryrun.pytorch import launches, unsimulated

_NAMESPACE = "_C_ascend"
_CUDA_ALLOCATOR = "vllm.cumem_allocator"
# By module, the functions that are imported from it whether or not they are used.
_ABSENT = {
    "vllm_ascend.vllm_ascend_C": "",
    # It describes operators of the extension.
    "vllm_ascend.meta_registration": "",
    "memfabric_hybrid": "offload",
    "fla_npu": "",
    "fla_npu.ops": "",
    "fla_npu.ops.ascendc": """causal_conv1d_fn causal_conv1d_update chunk_kda_fwd recurrent_kda
        recurrent_gated_delta_rule""",
}
_npu = torch.ops.npu


def _add_and_norm(x1: Any, x2: Any, gamma: Any, epsilon: float, **_: Any) -> Any:
    return _npu.npu_add_rms_norm(x1, x2, gamma, epsilon)


def _choose_experts(x: Any, k: int, bias_opt: Any, **settings: Any) -> Any:
    return _npu.npu_moe_gating_top_k(x, k, bias=bias_opt, **settings)


def _gated_product(x: Any, weight: Any, weight_scale: Any, **named: Any) -> Any:
    lists = [each if isinstance(each, list) else [each] for each in (weight, weight_scale)]
    result, scales = _npu.npu_grouped_matmul_swiglu_quant_v2(
        x, *lists, named["x_scale"], named["group_list"]
    )
    return result, scales, torch.empty_like(scales)


def _gate_and_quantise(clamp_limit: float, **named: Any) -> Any:
    return _npu.npu_dequant_swiglu_quant(**named)


def _fill_cache(scatter_mode: str, **named: Any) -> None:
    _npu.npu_scatter_pa_kv_cache(**named)


def _skip_printing(**_: Any) -> None:
    unsimulated.note_no_effect("vllm-ascend's device_print", "nothing is printed")


_GATED = (
    "(Tensor x, Tensor{0} weight, Tensor{0} weight_scale, Tensor x_scale, Tensor group_list, *, "
    "Tensor? bias=None, Tensor? offset=None, float swiglu_limit=0.0) -> (Tensor, Tensor, Tensor)"
)
# Each function gets all its arguments by name.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, "
    "float epsilon=1e-6) -> (Tensor, Tensor, Tensor)": _add_and_norm,
    "npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)": (
        lambda x, gamma, epsilon: _npu.npu_rms_norm(x, gamma, epsilon)
    ),
    "moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode, "
    "int renorm, int norm_type, bool out_flag, float routed_scaling_factor, float eps, "
    "Tensor? bias_opt=None) -> (Tensor, Tensor, Tensor)": _choose_experts,
    "npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1, "
    "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
    "int quant_mode=0, int[2] active_expert_range=[], int row_idx_type=0) "
    "-> (Tensor, Tensor, Tensor, Tensor)": lambda **named: _npu.npu_moe_init_routing_v2(**named),
    f"grouped_matmul_swiglu_quant_weight_nz{_GATED.format('')}": _gated_product,
    f"grouped_matmul_swiglu_quant_weight_nz_tensor_list{_GATED.format('[]')}": _gated_product,
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, "
    "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
    "Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=True, "
    "int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, "
    "float glu_bias=0.0) -> (Tensor, Tensor)": _gate_and_quantise,
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_mapping, *, str cache_mode='Norm', "
    "str scatter_mode='None') -> ()": _fill_cache,
    "device_print(str msg) -> ()": _skip_printing,
    "device_print_tensor(Tensor tensor) -> ()": _skip_printing,
    "get_physical_device_id(int user_device_id) -> int": lambda user_device_id: user_device_id,
}


def _by_name(function: Callable[..., Any], schema: str) -> Callable[..., Any]:
    defaults = {each.name: each.default_value for each in torch._C.parse_schema(schema).arguments}
    return lambda *args, **named: function(
        **{**defaults, **dict(zip(defaults, args, strict=False)), **named}
    )


@functools.cache
def _define_operators() -> Any:
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    for schema, function in _OPERATORS.items():
        name = library.define(schema)
        library.impl(name, _by_name(function, schema), "CompositeExplicitAutograd")
    return library


def _name_missing_operator(original: Wrapper, namespace: Any, name: str) -> Any:
    try:
        return original(namespace, name)
    except AttributeError:
        if namespace.name != _NAMESPACE:
            raise
        raise AttributeError(f"dryrun does not simulate vllm-ascend's operator {name}") from None


def _install(run: runs.Run, package: ModuleType) -> None:
    _define_operators()
    apply(run, [Wrap(ACCURACY, "torch._ops:_OpNamespace.__getattr__", _name_missing_operator)])
    for name, functions in _ABSENT.items():
        module = sys.modules[name] = ModuleType(name)
        run.cleanup.callback(sys.modules.pop, name, None)
        vars(module).update(
            {
                function: unsimulated.refused(f"{name}.{function}", "it is built against CANN")
                for function in functions.split()
            },
            __spec__=ModuleSpec(name, None),
            __path__=[],
            __getattr__=unsimulated.other_names(name),
        )
        owner, _, last = name.rpartition(".")
        if owner:
            setattr(sys.modules.get(owner, package), last, module)


def _build_for_the_card(run: runs.Run, build_info: ModuleType) -> None:
    """PyPI's wheel is for the A2, and each other chip has a build of its own."""
    product = run.profile.product_name
    kinds = {"Ascend910_93": "A3", "Ascend310P": "_310P", "Ascend950": "A5"}
    kind = next((kind for start, kind in kinds.items() if product.startswith(start)), "A2")
    vars(build_info)["__device_type__"] = kind


def _add_ascend_language(run: runs.Run, language: ModuleType) -> None:
    """vllm-ascend looks these up as it loads. Only kernels call them, and none is compiled."""
    for name in ("insert_slice", "extract_slice", "get_element"):
        if not hasattr(language, name):
            refuse = unsimulated.refused(name, "it works only inside a kernel")
            setattr(language, name, language.core.builtin(refuse))
            run.cleanup.callback(delattr, language, name)


def _on_import(run: runs.Run, package: ModuleType) -> None:
    _install(run, package)
    apply(run, [Hook(ACCURACY, "triton.language", _add_ascend_language)])


def _hide_cuda_allocator(run: runs.Run, _vllm: ModuleType) -> None:
    """The vLLM on an Ascend host is built without it, and PyPI's would ask for a CUDA driver."""
    sys.modules[_CUDA_ALLOCATOR] = None  # type: ignore[assignment]
    run.cleanup.callback(sys.modules.pop, _CUDA_ALLOCATOR, None)


PATCHES = [
    launches.run_own_kernels("vllm"),
    launches.run_own_kernels("vllm_ir"),
    Hook(ACCURACY, "vllm", _hide_cuda_allocator, when=runs.on_npu),
    Hook(ACCURACY, "vllm_ascend", _on_import, when=runs.on_npu),
    Hook(ACCURACY, "vllm_ascend._build_info", _build_for_the_card, when=runs.on_npu),
]
