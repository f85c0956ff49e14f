"""vLLM's engine: its scheduler gets filler tokens and the cards' time, and perhaps a load."""

import functools
import os
import random
import sys
import time
from typing import Any

from dryrun import messages, runs
from dryrun.errors import SetupError
from dryrun.patching import ACCURACY, Wrap, Wrapper
from dryrun.patching.patch import release_of
from dryrun.serving import figures, load
from dryrun.serving.meter import Meter

_FILLER = " This is filler from a dry run."
# The length of an answer to a request that sets none.
_USUAL_ANSWER = 64
_SECONDS_BETWEEN_SAVES = 1.0
_NO_ROOM = ("No available memory for the cache blocks", "larger than the available KV cache")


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
        self._filler = _filler_tokens(self._config.model_config)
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
        for name in before - set(self._scheduler.requests):
            self._meter.forget(name)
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
            output.sampled_token_ids = [
                self._next_token(name) if name in sampled else [] for name in output.req_ids
            ]
        answers = original(step, output)
        parts = [part for answer in answers.values() for part in answer.outputs]
        for part in parts:
            self._meter.produce(part.request_id, len(part.new_token_ids))
            if part.finished:
                self._meter.end(part.request_id)
        is_due = time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES
        if any(part.finished for part in parts) and (is_due or not self._meter.unanswered):
            self._save()
        return answers

    def _next_token(self, name: str) -> list[int]:
        request = self._scheduler.requests.get(name)
        made = request.num_output_tokens if request else 0
        if made >= _USUAL_ANSWER - 1 and made >= request.sampling_params.min_tokens:
            length = request.num_prompt_tokens + request.max_tokens
            end = request.sampling_params.eos_token_id
            if length >= self._config.model_config.max_model_len and end is not None:
                return [end]
        return [self._filler[made % len(self._filler)]]

    def _save(self) -> None:
        self._meter.describe(self._serving, self._from_clients)
        figures.save(self._serving, runs.outermost().scratch, self._name)
        runs.current().on_serving(False)
        self._saved_at = time.monotonic()


def _filler_tokens(model_config: Any) -> list[int]:
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)
    return list(tokenizer.encode(_FILLER, add_special_tokens=False) if tokenizer else ()) or [0]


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
    parallel = config.parallel_config
    run.note(
        "serving_times",
        "Answers are filler. Times that a client, /metrics or a progress bar shows are this "
        "host's, and say nothing of a card; only this report's are estimates for it.",
    )
    if parallel.enable_expert_parallel:
        run.note(
            "expert_times",
            "A card's experts are timed as if they got every row of their buffer, so long prompts "
            "seem slower than they are.",
        )
    if config.speculative_config:
        run.warn("speculation", "no drafted token is accepted, so the times are too long.")
    if parallel.pipeline_parallel_size * parallel.data_parallel_size > 1:
        run.warn("serving_stages", "times with pipeline or data parallelism have not been checked.")


def _checked_load(text: str, config: Any) -> load.Load:
    wanted, longest = load.parse(text), config.model_config.max_model_len
    if wanted.input + wanted.output > longest:
        raise SetupError(
            f"--load has requests of {wanted.input + wanted.output} tokens, and the engine takes "
            f"at most {longest}"
        )
    if config.parallel_config.data_parallel_size > 1:
        raise SetupError(
            "--load is for one engine; leave out data parallelism, and divide the load"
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


PATCHES = [
    Wrap(ACCURACY, "vllm.v1.engine.core:EngineCore.__init__", _start_engine, when=runs.on_npu),
    Wrap(ACCURACY, "vllm.v1.engine.core:EngineCoreProc._send_engine_dead", _announce_death),
    Wrap(ACCURACY, "vllm.v1.metrics.loggers:LoggingStatLogger.log", _keep_quiet),
    Wrap(ACCURACY, "vllm.entrypoints.launcher:serve_http", _listen, releases="<0.30"),
    Wrap(ACCURACY, "vllm.entrypoints.launchers.launcher:serve_http", _listen, releases=">=0.30"),
]
