"""vLLM's engine: its scheduler gets filler tokens and the cards' time, and perhaps a load."""

import functools
import os
import random
import signal
import sys
import time
from typing import Any

from dryrun import messages, runs
from dryrun.errors import SetupError
from dryrun.integrations.vllm.filler import Filler
from dryrun.patching import ACCURACY, Wrap, Wrapper
from dryrun.patching.patch import release_of
from dryrun.serving import figures, load
from dryrun.serving.meter import Meter

_SECONDS_BETWEEN_SAVES = 1.0
_NO_ROOM = (
    "No available memory for the cache blocks",
    "larger than the available KV cache",
    "less than desired GPU memory utilization",
)


class _Follower:
    def __init__(self, engine: Any) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._config = engine.vllm_config
        self._meter = Meter()
        self._name = f"{time.monotonic_ns():020}-{os.getpid()}"
        # By the id of each step in flight, the requests that get a token from it.
        self._sampled: dict[int, set[str]] = {}
        self._saved_at = 0.0
        self._from_clients = True
        self._filler = Filler(self._config.model_config)
        self._serving = _describe(engine)
        for name in ("add_request", "finish_requests", "schedule", "update_from_output"):
            own = functools.partial(getattr(self, f"_{name}"), getattr(self._scheduler, name))
            setattr(self._scheduler, name, own)
        self._save()

    def serve(self, wanted: load.Load) -> None:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        vocabulary, chance = range(self._config.model_config.get_vocab_size()), random.Random(0)

        def submit(name: str) -> None:
            # Random prompts share no prefix.
            prompt = chance.choices(vocabulary, k=wanted.input)
            settings = SamplingParams(max_tokens=wanted.output, ignore_eos=True, temperature=0)
            hasher = self._engine.request_block_hasher
            self._engine.add_request(Request(name, prompt, settings, None, block_hasher=hasher))

        def step() -> None:
            _outputs, has_executed = self._engine.step_fn()
            self._engine.post_step(has_executed)

        self._from_clients = False
        load.offer(wanted, self._meter, submit, step)

    def _add_request(self, original: Wrapper, request: Any) -> None:
        self._meter.arrive(request.request_id, request.num_prompt_tokens, self._meter.now)
        if request.use_structured_output:
            runs.current().warn(
                "structured_output", "filler follows no grammar, so vLLM ended such a request."
            )
        original(request)

    def _finish_requests(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        """The front end stops a request so: at a stop string, or when its client has gone."""
        before = set(self._scheduler.requests)
        result = original(*args, **kwargs)
        for name in (stopped := before - set(self._scheduler.requests)):
            self._meter.cut_short(name)
        if stopped:
            self._save_when_due()
        return result

    def _schedule(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        step = original(*args, **kwargs)
        requests = self._scheduler.requests
        self._sampled[id(step)] = {
            name for name in step.num_scheduled_tokens if not requests[name].is_prefill_chunk
        }
        self._meter.preemptions += len(step.preempted_req_ids or ())
        return step

    def _update_from_output(self, original: Wrapper, step: Any, output: Any) -> Any:
        sampled = self._sampled.pop(id(step))
        if step.num_scheduled_tokens:
            self._meter.now += max(self._engine.collective_rpc("dryrun_step_seconds"))
        if step.num_scheduled_tokens and not self._engine.is_pooling_model:
            requests = self._scheduler.requests
            self._filler.write(output, {name: requests.get(name) for name in sampled})
        answers = original(step, output)
        parts = [part for answer in answers.values() for part in answer.outputs]
        for part in parts:
            self._meter.produce(part.request_id, len(part.new_token_ids))
            if part.finished:
                self._meter.end(part.request_id)
        if any(part.finished for part in parts):
            self._save_when_due()
        return answers

    def _save_when_due(self) -> None:
        if not self._meter.unanswered or time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
            self._save()

    def _save(self) -> None:
        self._meter.describe(self._serving, self._from_clients)
        figures.save(self._serving, runs.outermost().scratch, self._name)
        runs.current().on_serving(False)
        self._saved_at = time.monotonic()


def _describe(engine: Any) -> Any:
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    config, cache = engine.vllm_config, engine.scheduler.kv_cache_config
    parallel, length = config.parallel_config, config.model_config.max_model_len
    # The cache is sized for the card that has least room.
    memory = max(engine.collective_rpc("dryrun_memory"), key=lambda each: sum(each.values()))
    requests = cache.kv_cache_groups and get_max_concurrency_for_kv_cache_config(config, cache)
    return messages.Serving(
        engine=f"vLLM {release_of('vllm')}",
        cards=parallel.world_size,
        tensor_parallel=parallel.tensor_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
        kv_cache_bytes=max(engine.available_gpu_memory_for_kv_cache, 0),
        kv_cache_tokens=round((requests or 0) * length),
        max_length=length,
        full_length_requests=requests or 0,
        **memory,
    )


def _note_limits(run: runs.Run, config: Any) -> None:
    run.note(
        "serving_times",
        "Answers are filler. Times that a client, /metrics or a progress bar shows are this "
        "host's, and say nothing of a card; only this report's are estimates for it.",
    )
    if config.parallel_config.enable_expert_parallel:
        run.note(
            "expert_times",
            "A card's experts are timed as if they got every row of their buffer, so long prompts "
            "seem slower than they are.",
        )
    if config.speculative_config:
        run.warn("speculation", "no drafted token is accepted, so the times are too long.")


def _checked_load(text: str, config: Any) -> load.Load:
    wanted, longest = load.parse(text), config.model_config.max_model_len
    if wanted.input + wanted.output > longest:
        raise SetupError(
            f"--load has requests of {wanted.input + wanted.output} tokens, and the engine takes "
            f"at most {longest}"
        )
    if config.model_config.runner_type != "generate":
        raise SetupError("--load is for a model that generates text")
    return wanted


def _start_engine(original: Wrapper, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    run = runs.current()
    _note_limits(run, engine.vllm_config)
    follower = _Follower(engine)
    if run.options.load is None:
        return
    try:
        wanted = _checked_load(run.options.load, engine.vllm_config)
    except SetupError as error:
        run.abort(str(error))
        raise
    follower.serve(wanted)
    run.on_load_served()


def _announce_death(original: Wrapper, engine: Any) -> None:
    """The engine's parent may kill it before its error has got to the top."""
    run = runs.current()
    run.fail(sys.exc_info()[1] or RuntimeError("the engine died"))
    run.on_serving(False)
    original(engine)


def _watch_engines(original: Wrapper, manager: Any) -> None:
    """A killed engine cannot say so, and its server would end as if it had been asked to."""
    original(manager)
    if any(
        each.name == manager.failed_proc_name and each.exitcode == -signal.SIGKILL
        for each in manager.processes
    ):
        runs.current().fail(RuntimeError("vLLM's engine was killed; is the host out of memory?"))


def _listen(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    runs.current().on_serving(True)
    return original(*args, **kwargs)


def _keep_quiet(_original: Wrapper, /, *_: Any, **__: Any) -> None:
    """Its tokens a second would be the host's."""


def _lacks_room_for_cache(error: BaseException) -> bool:
    return isinstance(error, ValueError) and any(words in str(error) for words in _NO_ROOM)


def start(run: runs.Run) -> None:
    run.out_of_memory_tests.append(_lacks_room_for_cache)
    run.amend_report.append(lambda report: figures.add_to(report, run.scratch))


_MANAGER = "vllm.v1.engine.utils:CoreEngineProcManager"

PATCHES = [
    Wrap(ACCURACY, f"{_MANAGER}.monitor_engine_liveness", _watch_engines),
    Wrap(ACCURACY, "vllm.v1.engine.core:EngineCore.__init__", _start_engine, when=runs.on_npu),
    Wrap(ACCURACY, "vllm.v1.engine.core:EngineCoreProc._send_engine_dead", _announce_death),
    Wrap(ACCURACY, "vllm.v1.metrics.loggers:LoggingStatLogger.log", _keep_quiet),
    # The parent of several servers.
    Wrap(ACCURACY, "vllm.v1.utils:wait_for_completion_or_failure", _listen),
    Wrap(ACCURACY, "vllm.entrypoints.launcher:serve_http", _listen, releases="<0.30"),
    Wrap(ACCURACY, "vllm.entrypoints.launchers.launcher:serve_http", _listen, releases=">=0.30"),
]
