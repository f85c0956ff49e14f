"""The tokens that vLLM's engine gets in place of sampled ones."""

import copy
from typing import Any

from dryrun import runs
from dryrun.patching import ACCURACY, Wrap, Wrapper

_TEXT = " This is filler from a dry run."
# The length of an answer to a request that sets none.
_USUAL_ANSWER = 64
# Tells the engine so, among a request's extra arguments.
_OPEN_ENDED = "dryrun_open_ended"


class Filler:
    def __init__(self, model_config: Any) -> None:
        from vllm.tokenizers import cached_tokenizer_from_config

        tokenizer = cached_tokenizer_from_config(model_config)
        self._tokens = (tokenizer and tokenizer.encode(_TEXT, add_special_tokens=False)) or [0]

    def write(self, output: Any, requests: dict[str, Any]) -> None:
        """`requests` are those that get a token, by name. One that has ended since is None."""
        output.sampled_token_ids = [
            [self._next(requests[name])] if name in requests else [] for name in output.req_ids
        ]
        for index, tokens in enumerate(output.sampled_token_ids if output.logprobs else ()):
            if tokens:
                output.logprobs.slice_request(index, 1).logprob_token_ids[:, 0] = tokens[0]

    def _next(self, request: Any) -> int:
        made = request.num_output_tokens if request else 0
        if made >= _USUAL_ANSWER - 1:
            settings = request.sampling_params
            may_end = _OPEN_ENDED in (settings.extra_args or ()) and made >= settings.min_tokens
            if may_end and settings.eos_token_id is not None:
                return int(settings.eos_token_id)
        return int(self._tokens[made % len(self._tokens)])


class _ServersLimit(int):
    """The limit that a server gives to a request that has none."""


def _choose_limit(original: Wrapper, longest: int, asked: Any, /, *args: Any, **kwargs: Any) -> Any:
    limit = original(longest, asked, *args, **kwargs)
    return _ServersLimit(limit) if asked is None else limit


def _mark_open_ended(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    request = original(*args, **kwargs)
    limits = [each.max_tokens for each in (*args, *kwargs.values()) if hasattr(each, "max_tokens")]
    if any(isinstance(limit, _ServersLimit | None) for limit in limits):
        settings = request.sampling_params = copy.copy(request.sampling_params)
        settings.max_tokens = int(settings.max_tokens)
        settings.extra_args = {**(settings.extra_args or {}), _OPEN_ENDED: True}
    return request


_PROCESSOR = "vllm.v1.engine.input_processor:InputProcessor"
_ON_NPU: dict[str, Any] = {"when": runs.on_npu}

PATCHES = [
    Wrap(
        ACCURACY, "vllm.entrypoints.serve.utils.api_utils:get_max_tokens", _choose_limit, **_ON_NPU
    ),
    Wrap(ACCURACY, f"{_PROCESSOR}.process_inputs", _mark_open_ended, **_ON_NPU),
]
