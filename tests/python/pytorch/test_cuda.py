"""NVIDIA profiles. They need a process of their own, so one script gathers all the facts."""

import json

import pytest
import torch
from support import Shell

MIB = 2**20
SCRIPT = """
    import importlib.util, json, torch, transformers
    from torch import nn
    from torch.nn.functional import dropout, scaled_dot_product_attention as attention

    def saved_bytes(function):
        before = torch.cuda.memory_allocated()
        kept = function()
        return torch.cuda.memory_allocated() - before

    def extra_peak(function):
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    facts = {"name": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability()}
    facts["npu"] = transformers.utils.is_torch_npu_available()
    x = torch.empty(1024, 1024, device="cuda", requires_grad=True)
    facts["allocated"] = torch.cuda.memory_allocated()
    facts["reserved"] = torch.cuda.memory_reserved()
    facts["product"] = saved_bytes(lambda: x @ x)
    torch._C._cuda_clearCublasWorkspaces()
    facts["cleared"] = torch.cuda.memory_allocated()
    facts["first"] = extra_peak(lambda: x @ x)
    facts["dropout"] = saved_bytes(lambda: dropout(x))
    q = torch.empty(1, 8, 1024, 64, dtype=torch.half, device="cuda", requires_grad=True)
    mask = torch.ones(1024, 1024, dtype=torch.bool, device="cuda")
    cuda = torch.backends.cuda
    asked = [cuda.SDPAParams(q, q, q, m, 0.0, False, False) for m in (None, mask.half())]
    facts["flash"] = [cuda.can_use_flash_attention(each) for each in asked]
    facts["efficient"] = cuda.can_use_efficient_attention(asked[1])
    facts["cudnn"] = torch.backends.cudnn.version()
    facts["blas"] = torch._C._cuda_getCublasWorkspaceSize()
    facts["shared"] = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    odds = x.softmax(1)
    facts["softmax"] = extra_peak(lambda: torch.autograd.grad(odds, x, odds))
    facts["strided"] = [extra_peak(lambda: x @ right) for right in (x.T, x[:1].expand_as(x))]
    x.untyped_storage().resize_(0)
    facts["exact"] = (torch.arange(3).cuda() * 2).tolist()

    config = transformers.LlamaConfig(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model = transformers.LlamaForCausalLM(config).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    for tokens in torch.utils.data.DataLoader(torch.randint(99, (4, 16)), 2, pin_memory=True):
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
            output = torch.compile(model)(tokens.cuda(non_blocking=True), use_cache=False).logits
        scaler.scale(output.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    facts["autocast"], facts["state"] = str(output.dtype), len(optimizer.state)
    facts["generated"] = model.generate(tokens.cuda(), max_new_tokens=4, do_sample=True).shape[1]
    recurrent = nn.LSTM(8, 8).cuda()
    recurrent(torch.ones(3, 2, 8, device="cuda"))[0].sum().backward()
    import torchvision
    boxes = torch.rand(5, 5, device="cuda")
    facts["pooled"] = torchvision.ops.roi_align(torch.rand(1, 3, 9, 9).cuda(), boxes, 2).shape
    try:
        torch.empty(100 * 2**30, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        facts["error"] = str(error)
    print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    result = Shell(tmp_path_factory.mktemp("cuda")).run(
        SCRIPT, "--device", "h100", "--oom", "raise"
    )
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def test_the_card_is_a_gpu_and_no_npu(facts):
    assert (facts["name"], facts["capability"], facts["npu"]) == (
        "NVIDIA H100 80GB HBM3",
        [9, 0],
        False,
    )


def test_requests_have_no_pad(facts):
    assert (facts["allocated"], facts["reserved"]) == (4 * MIB, 20 * MIB)
    assert facts["error"].startswith("CUDA out of memory. Tried to allocate 100.00 GiB")


def test_the_first_product_takes_a_cublas_workspace(facts):
    # From 2.15 on, each operation takes its own.
    kept = 32 * MIB if torch.__version__ < "2.15" else 0
    assert (facts["product"], facts["cleared"]) == (4 * MIB + kept, 4 * MIB)
    assert facts["first"] == (4 + 32) * MIB - kept


def test_temporaries_of_pytorchs_own_kernels(facts):
    assert facts["softmax"] == 2 * 4 * MIB
    workspace = 0 if torch.__version__ < "2.15" else 32 * MIB
    assert facts["strided"] == [4 * MIB + workspace, 2 * 4 * MIB + workspace]


def test_dropout_keeps_a_byte_for_each_element(facts):
    assert facts["dropout"] == (4 + 1) * MIB


def test_an_extensions_own_cuda_kernel_is_never_called(facts):
    assert facts["pooled"] == [5, 3, 2, 2]


def test_mixed_precision_training_and_generation(facts):
    assert (facts["autocast"], facts["state"], facts["generated"]) == ("torch.float16", 12, 20)
    assert facts["exact"] == [0, 2, 4]


def test_questions_about_the_card_need_no_driver(facts):
    # Flash attention takes no mask.
    assert facts["flash"] == [True, False] and facts["efficient"]
    assert (facts["blas"], facts["shared"]) == (32 * MIB, 227 * 1024)
    # The wheel of 2.9 ships a later minor release than it was built with, which is what we report.
    if not torch.__version__.startswith("2.9."):
        assert facts["cudnn"] == torch.backends.cudnn.version()
    assert (facts["cudnn"] or 0) // 10000 == (torch.backends.cudnn.version() or 0) // 10000
