"""Blocks every change to a Hub, beneath its library: by HTTP method, and in Xet and Git."""

import json
import os
import re
import sys
import traceback
from typing import Any, NoReturn
from urllib.parse import urlsplit

from dryrun import patching, runs
from dryrun.patching import SAFETY, SPEED, Hook, Wrap, Wrapper

_LIBRARIES = re.compile(
    r"(huggingface_hub|modelscope_hub|modelscope\.(hub|msdatasets)|openmind_hub)\b"
)
# Its requests ask a served model for an answer.
_INFERENCE = "huggingface_hub.inference."
_HOSTS = re.compile(r"(www\.)?(huggingface\.co|hf\.co|modelscope\.(cn|ai)|modelers\.cn)")
_ENDPOINT_VARIABLES = (
    "HF_ENDPOINT",
    "MODELSCOPE_DOMAIN",
    "MODELSCOPE_ENDPOINT",
    "OPENMIND_HUB_ENDPOINT",
)
# Queries and logins that send a body.
_READS = re.compile(
    r"""POST\ .*(
        /api/(models|datasets|spaces|kernels|buckets)/([^/]+/){1,2}paths-info(/[^/]+)?
      | /api/validate-yaml | /oauth/(token|device) | /api/v1/login )
    | PUT\ .*/(api|openapi)/v1/(models/?|dolphin/\w+|mcp/servers)""",
    re.VERBOSE,
)
# Hugging Face's clients look at the status, and ModelScope's, under /v1/, at these fields.
_SUCCESS = {"Code": 200, "Success": True, "Data": {}, "success": True, "data": {}}
_GIT_REMOTES = ("https://", "http://", "ssh://", "git@")
_NO_PUSH = "url.a-dry-run-does-not-push://.pushInsteadOf"


def record(target: object) -> None:
    runs.current().record_diversion("Hub push", target)


def start(run: runs.Run) -> None:
    """Git is another program, so its settings make a push fail before it connects."""
    if run.options.allow_uploads or _NO_PUSH in os.environ.values():
        return
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    for index, remote in enumerate(_GIT_REMOTES, first):
        run.set_variable(f"GIT_CONFIG_KEY_{index}", _NO_PUSH)
        run.set_variable(f"GIT_CONFIG_VALUE_{index}", remote)
    run.set_variable("GIT_CONFIG_COUNT", str(first + len(_GIT_REMOTES)))


def _is_change(method: str, url: str) -> bool:
    address = urlsplit(url)
    if method in ("GET", "HEAD", "OPTIONS") or _READS.fullmatch(f"{method} {address.path}"):
        return False
    callers = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None)]
    if any(name.startswith(_INFERENCE) for name in callers):
        return False
    host = address.netloc.rpartition("@")[2]
    endpoints = [os.environ.get(name, "").split("//")[-1] for name in _ENDPOINT_VARIABLES]
    return bool(
        any(map(_LIBRARIES.match, callers))
        or _HOSTS.fullmatch(address.hostname or "")
        or host in (endpoint.partition("/")[0] for endpoint in endpoints)
    )


class _Answer(dict[str, Any]):
    """Says that a request succeeded, and explains why it cannot say more."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(
            f"the Hub's answer has no {key!r}, because a dry run blocks changes to a Hub; "
            "--allow-uploads lets them through"
        )


def _answer(client: Any, request: Any) -> Any:
    """A response in place of the Hub's, or None if the request may be sent."""
    method = request.method.upper()
    if not _is_change(method, str(request.url)):
        return None
    # A query or a user name may hold a token.
    address = urlsplit(str(request.url))
    runs.current().record_diversion(
        "Hub change", f"{method} {address.netloc.rpartition('@')[2]}{address.path}"
    )
    body = json.dumps(_SUCCESS if "/v1/" in address.path else {}).encode()
    library = sys.modules[type(request).__module__.partition(".")[0]]
    if hasattr(client, "build_request"):
        response = library.Response(200, content=body, request=request)
    else:
        response = library.Response()
        response.status_code, response.url, response.request = 200, request.url, request
        response._content, response._content_consumed = body, True
    response.json = lambda **_: _Answer(json.loads(body))
    return response


def _send(original: Wrapper, client: Any, request: Any, **kwargs: Any) -> Any:
    response = _answer(client, request)
    return original(client, request, **kwargs) if response is None else response


async def _send_async(original: Wrapper, client: Any, request: Any, **kwargs: Any) -> Any:
    response = _answer(client, request)
    return await original(client, request, **kwargs) if response is None else response


def _refuse_upload(original: Wrapper, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    runs.current().record_diversion("Hub change", f"hf_xet's {original.__name__}")
    raise PermissionError("a dry run blocks uploads to a Hub; --allow-uploads lets them through")


def _guard_xet(run: runs.Run, xet: Any) -> None:
    """Its requests are made by native code, and each release has other functions for uploads."""
    names = [*dir(xet), *(f"XetSession.{name}" for name in dir(getattr(xet, "XetSession", None)))]
    uploads = [name for name in names if "upload" in name]
    patching.apply(run, [Wrap(SAFETY, f"hf_xet:{name}", _refuse_upload) for name in uploads])


def _note_openmind(run: runs.Run, _library: Any) -> None:
    run.note("whole_download", "openMind is in use, and any weights from it are downloaded whole.")


PATCHES = [
    Hook(SPEED, "openmind_hub", _note_openmind),
    Wrap(SAFETY, "requests:Session.send", _send, when=runs.blocks_uploads),
    *(
        Wrap(SAFETY, f"{library}:{client}.send", wrapper, when=runs.blocks_uploads)
        for library in ("httpx", "httpx2")
        for client, wrapper in (("Client", _send), ("AsyncClient", _send_async))
    ),
    Hook(SAFETY, "hf_xet", _guard_xet, when=runs.blocks_uploads),
]
