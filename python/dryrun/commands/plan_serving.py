"""`dryrun plan --mode serve`."""

import bisect
import dataclasses
import functools
import math
from typing import Any

import click

from dryrun import _core, session
from dryrun.errors import SetupError
from dryrun.planning import batching, model
from dryrun.planning.deployment import Deployment, Engine
from dryrun.reports import columns
from dryrun.reports.outputs import Outputs
from dryrun.serving import load

_MOST_CARDS = 16
# Beyond this a plan would take minutes.
_MOST_OUTPUT_TOKENS = 5 * 10**6


@dataclasses.dataclass(frozen=True)
class Targets:
    """For the median request, in milliseconds."""

    first_token: float | None
    each_later_token: float | None

    def missed_by(self, served: Any) -> str:
        if self.first_token and 1e3 * served.first_token.p50 > self.first_token:
            return "first token too late"
        if self.each_later_token and 1e3 * served.each_later_token.p50 > self.each_later_token:
            return "tokens too slow"
        return ""


def plan(
    name: str,
    cards: int | None,
    length: int | None,
    settings: dict[str, Any],
    targets: Targets,
    options: session.Options,
    outputs: Outputs,
) -> int:
    sizes = model.read(name)
    engine = Engine(sizes, length or sizes.longest, **settings)
    run = session.Run(options)
    if run.profile.device_type != "npu":
        raise SetupError(f"--mode serve follows vllm-ascend, and {run.profile.name} is no NPU")
    if engine.batched_tokens < engine.sequences:
        raise SetupError(f"vLLM needs --batched-tokens of at least --batch, {engine.sequences}")
    wanted = _load_for(options.load, engine)
    counts = [
        count
        for count in range(1, _MOST_CARDS + 1)
        if sizes.heads % count == (cards or _MOST_CARDS) % count == 0
        and not (sizes.key_heads % count and count % sizes.key_heads)
    ]
    # On a given number of cards, as many copies run as there is room for.
    tried = [
        _try(Deployment(engine, count, run), _share(wanted, (cards or count) // count), targets)
        for count in counts
    ]
    tried.sort(key=lambda each: (bool(each.shortfall), _cost(each, wanted) if cards else 0))
    click.echo(
        f"{sizes.parameters / 1e9:.2f} billion parameters in "
        f"{'W8A8' if engine.is_quantised else '16 bits'} on {run.profile.name}: requests of "
        f"{wanted.input} tokens in and {wanted.output} out, and room for {engine.max_length}.\n"
    )
    if sizes.states_quantisation and not engine.is_quantised:
        click.echo("Warning: the config's quantisation is left out. For W8A8, add --dtype w8a8.\n")
    if engine.max_length > sizes.longest:
        click.echo(f"Warning: past {sizes.longest} tokens, vLLM needs a config with scaled RoPE.\n")
    click.echo(_render(tried, engine, cards))
    report = _report(run, tried)
    outputs.write_files(report.SerializeToString())
    return 0 if report.fits else 3


def _load_for(text: str | None, engine: Engine) -> load.Load:
    wanted = load.parse(text or "")
    if text is None and wanted.input + wanted.output > engine.max_length:
        return load.Load(input=engine.max_length // 2, output=engine.max_length // 2)
    if wanted.input + wanted.output > engine.max_length:
        raise SetupError(f"--load has longer requests than the {engine.max_length} of --length")
    if "requests" in (text or "").lower() and not (wanted.rate or wanted.concurrency):
        wanted = dataclasses.replace(wanted, concurrency=wanted.requests)
    if wanted.requests * wanted.output > _MOST_OUTPUT_TOKENS:
        raise SetupError(f"plan takes a load of at most {_MOST_OUTPUT_TOKENS:,} output tokens")
    return wanted


def _share(wanted: load.Load, copies: int) -> load.Load:
    # A few requests of a steady load would find the engine idle.
    is_burst = not wanted.rate and wanted.requests == wanted.concurrency
    fewest = 1 if is_burst else min(wanted.requests, load.Load.requests)
    return dataclasses.replace(
        wanted,
        requests=max(math.ceil(wanted.requests / copies), fewest),
        rate=wanted.rate and wanted.rate / copies,
        concurrency=wanted.concurrency and math.ceil(wanted.concurrency / copies),
    )


def _cost(serving: Any, wanted: load.Load) -> float:
    """The shortest wait is best for a given load, and otherwise the most tokens for each card."""
    if wanted.rate or wanted.concurrency:
        return float(serving.load.whole_request.mean)
    return float(-serving.load.output_tokens_per_second / serving.cards)


def _try(deployment: Deployment, wanted: load.Load, targets: Targets) -> Any:
    idle = deployment.describe()
    if idle.shortfall:
        return idle

    def serve(offered: load.Load) -> Any:
        serving = deployment.describe()
        meter = batching.serve(deployment, offered, serving.kv_cache_tokens)
        meter.describe(serving, from_clients=False)
        serving.shortfall = targets.missed_by(serving.load)
        return serving

    @functools.cache
    def at_once(count: int) -> Any:
        return serve(load.Load(load.ROUNDS * count, wanted.input, wanted.output, concurrency=count))

    held = idle.kv_cache_tokens // (wanted.input + wanted.output)
    most = min(held, deployment.engine.sequences, wanted.concurrency or held)
    if wanted.rate or wanted.concurrency:
        serving = serve(wanted)
        # A short load ends before its queue has grown long.
        if wanted.rate and wanted.rate > at_once(most).load.requests_per_second:
            serving.shortfall = "cannot keep up"
        return serving
    if at_once(most).shortfall:
        most = bisect.bisect(range(1, most), False, key=lambda n: bool(at_once(n).shortfall))
    return at_once(max(most, 1))


def _report(run: session.Run, tried: list[Any]) -> Any:
    report, best = run.report, tried[0]
    report.serving.extend(tried)
    card = report.ranks[0]
    card.outside_allocator_bytes += best.outside_pytorch_bytes
    held = best.weight_bytes + best.peak_activation_bytes + best.kv_cache_bytes
    card.peak_allocated_bytes = card.peak_reserved_bytes = held
    card.headroom_bytes = card.capacity_bytes - held - card.outside_allocator_bytes
    card.peak.parameter_bytes, card.peak.kv_cache_bytes = best.weight_bytes, best.kv_cache_bytes
    card.peak.temporary_bytes = best.peak_activation_bytes
    report.fits = card.fits = not best.shortfall
    if best.shortfall:
        report.violations.append(f"the best deployment has this shortfall: {best.shortfall}")
    return report


def _render(tried: list[Any], engine: Engine, cards: int | None) -> str:
    headings = "CARDS,WEIGHTS,KV TOKENS,FULL LENGTH,AT ONCE,FIRST TOKEN,EACH TOKEN,TOKENS/S,RESULT"
    rows = [headings.split(",")]
    for each in tried:
        served = each.load
        times = [f"{1e3 * t.p50:,.1f} ms" for t in (served.first_token, served.each_later_token)]
        speeds = [str(served.concurrency), *times, f"{served.output_tokens_per_second:,.0f}"]
        rows.append(
            [
                str(each.cards),
                _core.format_bytes(each.weight_bytes),
                f"{each.kv_cache_tokens:,}",
                f"{each.full_length_requests:.1f}",
                *(speeds if each.HasField("load") else ["-"] * len(speeds)),
                each.shortfall or "will do",
            ]
        )
    lines = columns.align(rows)
    lines += [
        "",
        "The cards share each layer. Weights are for one card, and FULL LENGTH is how many of the "
        "longest requests fit.",
        "Times are medians and estimates. They leave out the engine's Python, so real ones are "
        "longer.",
        *["Each row is one copy, with its share of the load."] * ((cards or 1) > 1),
        "",
    ]
    best = tried[0]
    if best.shortfall:
        return "\n".join([*lines, "None will do. Try a smaller --length, or easier targets."])
    copies = f"each of {cards // best.cards} copies of " if cards and cards > best.cards else ""
    flags = (
        f"--tensor-parallel-size {best.cards} --max-model-len {engine.max_length} "
        f"--max-num-batched-tokens {engine.batched_tokens} --max-num-seqs {engine.sequences} "
        f"--gpu-memory-utilization {engine.utilization}"
    )
    return "\n".join([*lines, f"vLLM's flags for {copies}the first:", f"  {flags}"])
