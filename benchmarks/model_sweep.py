"""One training step of every causal LM in transformers and every torchvision classifier.

Each runs at its default, full size on the virtual card. Many default configurations are broken, so
a failure counts only if the model works for real on the CPU, cut to two layers.
"""

import argparse
import contextlib
import multiprocessing
import resource
import warnings
from typing import Any

import torch
import torchvision
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import dryrun

HOST_BYTES = 14 * 2**30
SECONDS = 300


def language_model_step(name: str, device: str) -> None:
    config = transformers.AutoConfig.for_model(name)
    if device == "cpu":
        text = config.get_text_config()
        with contextlib.suppress(AttributeError, NotImplementedError):
            text.num_hidden_layers = min(2, text.num_hidden_layers)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    tokens = torch.randint(3, 30, (2, 64)).to(device)
    output = model(input_ids=tokens, labels=tokens)
    train(model, output.logits.sum() if output.get("loss") is None else output.loss.sum())


def classifier_step(name: str, device: str) -> None:
    model = torchvision.models.get_model(name).to(device)
    side = 299 if name == "inception_v3" else 224
    output = model(torch.rand(2, 3, side, side).to(device))
    train(model, (output if isinstance(output, torch.Tensor) else output.logits).sum())


def train(model: Any, loss: torch.Tensor) -> None:
    loss.backward()
    torch.optim.SGD(model.parameters()).step()


def attempt(step: Any, name: str, device: str, answer: Any) -> None:
    try:
        if device in ("cpu", "meta"):
            resource.setrlimit(resource.RLIMIT_DATA, (HOST_BYTES, HOST_BYTES))
            step(name, device)
        else:
            with dryrun.simulate(device) as run:
                step(name, run.profile.device_type)
        answer.send("")
    except BaseException as error:
        answer.send(f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200])


def failure_of(step: Any, name: str, device: str) -> str:
    """In a process of its own, so that a crash or a hang is a result."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=attempt, args=(step, name, device, theirs)
    )
    process.start()
    process.join(SECONDS)
    process.kill()
    return ours.recv() if ours.poll() else f"no answer (exit status {process.exitcode})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every architecture")
    parser.add_argument("--device", default="910b3")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    # Children then inherit the imports. PyTorch allows no fork after a backward pass.
    with dryrun.simulate(args.device) as run, torch.device(run.profile.device_type):
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))(torch.tensor([[1]]))
    for family, step, names in (
        ("causal LMs", language_model_step, list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)),
        ("classifiers", classifier_step, torchvision.models.list_models(torchvision.models)),
    ):
        passed = failed = 0
        for name in (name for name in names if name in (args.names or names)):
            failure = failure_of(step, name, args.device)
            if not failure:
                passed += 1
            elif failure == failure_of(step, name, "meta"):
                print(
                    f"{name}: {failure}\n    not counted: PyTorch's meta device fails the same way"
                )
            elif on_host := failure_of(step, name, "cpu"):
                print(f"{name}: {failure}\n    not counted, as on the CPU: {on_host}")
            else:
                failed += 1
                print(f"{name}: FAILS: {failure}")
        print(f"{family}: {passed} pass and {failed} fail (target: 95% pass)")


if __name__ == "__main__":
    main()
