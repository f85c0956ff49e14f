"""One training step of every causal LM in transformers and every torchvision classifier.

Each has its default configuration, and each is counted. A language model is first cut to a few
layers, and runs whole if that fails. Some default configurations are broken. A failure is put down
to that only if the CPU, with no dry run, raises the same error at the same line.
"""

import argparse
import collections
import functools
import gc
import multiprocessing
import resource
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pages
import torch
import torchvision
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import dryrun

HOST_BYTES = 4 * 2**30
CPU_SECONDS = 30
WALL_SECONDS = 600

Step = Callable[[str, str], None]


class Outcome(NamedTuple):
    error: str = ""
    refusals: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()


def cut(config: Any) -> None:
    """Keeps enough layers for one of each kind. Mixtures of experts start with up to 3 dense."""
    kinds = list(getattr(config, "layer_types", None) or ())
    needed = max([4, *(kinds.index(kind) + 1 for kind in kinds)])
    config.num_hidden_layers = min(needed, config.num_hidden_layers)
    if kinds:
        config.layer_types = kinds[:needed]


def language_model_step(name: str, device: str, whole: bool = True) -> None:
    config = transformers.AutoConfig.for_model(name)
    if not whole:
        cut(config.get_text_config())
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    tokens = torch.randint(3, 30, (2, 64)).to(device)
    output = model(input_ids=tokens, labels=tokens)
    train(model, output.logits.sum() if output.get("loss") is None else output.loss.sum())


def classifier_step(name: str, device: str) -> None:
    with torch.device(device):
        model = torchvision.models.get_model(name)
    side = 299 if name == "inception_v3" else 224
    output = model(torch.rand(2, 3, side, side).to(device))
    train(model, (output if isinstance(output, torch.Tensor) else output.logits).sum())


def train(model: Any, loss: torch.Tensor) -> None:
    loss.backward()
    torch.optim.SGD(model.parameters()).step()


def error_of(step: Step, name: str, device: str) -> str:
    """The error and the innermost line outside PyTorch and dryrun, or an empty string."""
    try:
        step(name, device)
    except Exception as error:
        ours = tuple(str(Path(package.__path__[0])) + "/" for package in (torch, dryrun))
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(each for each in reversed(frames) if not each.filename.startswith(ours))
        text = str(error).strip().partition("\n")[0][:200]
        return f"{Path(frame.filename).name}:{frame.lineno}: {type(error).__name__}: {text}"
    return ""


def attempt(step: Step, name: str, card: str | None, answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    if card is None:
        # Weights that are never written take no memory.
        with no_init_weights():
            answer.send(Outcome(error_of(step, name, "cpu")))
        return
    with dryrun.simulate(card, unsupported="report") as run:
        error = error_of(step, name, run.profile.device_type)
    found = {f"{Path(f.location).name}: {f.message}": f.refused for f in run.report.findings}
    refusals = tuple(text for text, refused in found.items() if refused)
    remarks = (*(text for text, refused in found.items() if not refused), *run.report.notes)
    answer.send(Outcome(error, refusals, remarks))


def resident_bytes(pid: int | None) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def outcome_of(step: Step, name: str, card: str | None) -> Outcome:
    """In a fork, so that a crash or a hang is a result. With no card, on the CPU."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=attempt, args=(step, name, card, theirs)
    )
    process.start()
    deadline = time.monotonic() + WALL_SECONDS
    while not ours.poll(0.1) and process.is_alive():
        if time.monotonic() > deadline or resident_bytes(process.pid) > HOST_BYTES:
            break
    process.kill()
    process.join()
    if ours.poll():
        return Outcome(*ours.recv())
    return Outcome(f"no answer on {card or 'the CPU'} (exit status {process.exitcode})")


def judge(step: Step, name: str, card: str, verbose: bool) -> str:
    may_cut = step is language_model_step
    first = functools.partial(language_model_step, whole=False) if may_cut else step
    outcome = outcome_of(first, name, card)
    if outcome.error and may_cut:
        outcome = outcome_of(step, name, card)
    details = [*outcome.refusals, *(outcome.remarks if verbose else ())]
    verdict = "refused" if outcome.refusals else "pass"
    if outcome.error:
        on_host = outcome_of(step, name, None).error
        verdict = "broken on the CPU too" if on_host == outcome.error else "fail"
        details.append(outcome.error)
        if verdict == "fail":
            details.append(f"on the CPU: {on_host or 'it runs'}")
    if details or verbose:
        print(f"{name}: {verdict}", *details, sep="\n    ", flush=True)
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every architecture")
    parser.add_argument("--device", default="910b3")
    parser.add_argument("--verbose", action="store_true", help="also print findings and notes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    # Children then inherit the imports. PyTorch allows no fork after a backward pass.
    with dryrun.simulate(args.device) as run, torch.device(run.profile.device_type):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        model(torch.tensor([[1]]))
        torch.optim.SGD(model.parameters()).step()
        del model
    gc.freeze()
    for family, step, names in (
        (
            "causal LMs of transformers",
            language_model_step,
            list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ),
        (
            "classifiers of torchvision",
            classifier_step,
            torchvision.models.list_models(torchvision.models),
        ),
    ):
        chosen = [name for name in names if name in (args.names or names)]
        counts = collections.Counter(judge(step, n, args.device, args.verbose) for n in chosen)
        print(f"{len(chosen)} {family}:", ", ".join(f"{n} {v}" for v, n in counts.most_common()))
        if not args.names and args.device == parser.get_default("device"):
            cells = (counts[each] for each in ("pass", "refused", "broken on the CPU too", "fail"))
            pages.write_row("accuracy", "models", family, len(chosen), *cells)
    gc.unfreeze()


if __name__ == "__main__":
    main()
