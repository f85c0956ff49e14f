"""The Hugging Face Hub: weights are not downloaded, and a program that pushes carries on."""

import concurrent.futures
import contextvars
from pathlib import Path
from typing import Any

from dryrun import files, runs
from dryrun.integrations import downloads, hollow_files, hub_changes
from dryrun.patching import SAFETY, SPEED, Wrap, Wrapper

# hub_changes blocks any change. These need an answer, or would first hash or upload large files.
_COMMITS = (
    "create_commit",
    "delete_file",
    "delete_files",
    "delete_folder",
    "upload_file",
    "upload_folder",
)
_PUSHES = dict.fromkeys(("create_repo", "preupload_lfs_files", *_COMMITS), "") | {
    "upload_large_folder": "<2",
    "batch_bucket_files": ">=1.5",
    "create_bucket": ">=1.5",
}

# The arguments of the download of weights that this thread is in.
_download = contextvars.ContextVar[dict[str, Any] | None]("download", default=None)


class _ServedHollow(Exception):
    """Leaves the download before the library records that it has the file."""


def _download_file(original: Wrapper, /, **request: Any) -> Any:
    name = request["filename"]
    if request["repo_type"] != "model" or not downloads.is_weights(name) or request.get("dry_run"):
        return original(**request)
    if "local_dir" in request and hollow_files.is_hollow(path := Path(request["local_dir"], name)):
        return str(path)
    token = _download.set(request)
    try:
        return original(**request)
    except _ServedHollow as served:
        return str(served)
    finally:
        _download.reset(token)


def _transfer(original: Wrapper, /, **transfer: Any) -> Any:
    """By now the library has found the file on the Hub, and in none of its caches."""
    request = _download.get()
    if request is None:
        return original(**transfer)
    path = transfer["destination_path"]
    if "local_dir" not in request:
        path = _snapshot(path.parents[1], request["revision"]) / request["filename"]
    if downloads.serve_hollow(
        request["repo_id"],
        request["filename"],
        path,
        transfer["expected_size"],
        lambda headers: _get(transfer, {**transfer["headers"], **headers}),
    ):
        raise _ServedHollow(path)
    return original(**transfer)


def _snapshot(repository: Path, revision: str) -> Path:
    reference = repository / "refs" / revision
    return repository / "snapshots" / (reference.read_text() if reference.is_file() else revision)


def _get(transfer: dict[str, Any], headers: dict[str, str]) -> Any:
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    url = transfer["url_to_download"]
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    if hasattr(_http, "http_stream_backoff"):
        return _http.http_stream_backoff("GET", url, **options)
    return _http.http_backoff("GET", url, stream=True, proxies=transfer["proxies"], **options)


def _look_in_cache(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """A download into a folder would copy a hollow file from the cache, and record it as whole."""
    found = original(*args, **kwargs)
    is_hollow = _download.get() and isinstance(found, str) and hollow_files.is_hollow(Path(found))
    return None if is_hollow else found


def _push(original: Wrapper, api: Any, /, *args: Any, **kwargs: Any) -> Any:
    import huggingface_hub as hub

    repo = kwargs.get("repo_id") or kwargs.get("bucket_id") or args[0]
    hub_changes.record(repo)
    name = repo if "/" in repo else f"dryrun/{repo}"
    result = None
    if original.__name__ == "create_repo":
        result = hub.RepoUrl(f"{api.endpoint}/{name}", endpoint=api.endpoint)
    elif original.__name__ == "create_bucket":
        result = hub.BucketUrl(f"{api.endpoint}/buckets/{name}", endpoint=api.endpoint)
    elif original.__name__ in _COMMITS:
        # Some releases can only parse an address at the default endpoint.
        result = hub.CommitInfo(
            commit_url=f"{hub.constants.ENDPOINT}/{name}/commit/0",
            commit_message="dry run",
            commit_description="",
            oid="0",
        )
    if not kwargs.get("run_as_future"):
        return result
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(result)
    return future


def skip_push(_original: Wrapper, _self: Any, /, *args: Any, **kwargs: Any) -> None:
    """Replaces a push_to_hub, which would serialise everything and read a repository never made."""
    hub_changes.record(kwargs.get("repo_id") or args[0])


def _git_push(_original: Wrapper, repository: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    hub_changes.record(f"git push in {repository.local_dir}")
    return repository.git_head_commit_url()


_DOWNLOADS = "huggingface_hub.file_download"
_API = "huggingface_hub.hf_api:HfApi"

PATCHES = [
    Wrap(SPEED, f"{_DOWNLOADS}:_hf_hub_download_to_cache_dir", _download_file),
    Wrap(SPEED, f"{_DOWNLOADS}:_hf_hub_download_to_local_dir", _download_file),
    Wrap(SPEED, f"{_DOWNLOADS}:_download_to_tmp_and_move", _transfer),
    Wrap(SAFETY, f"{_DOWNLOADS}:try_to_load_from_cache", _look_in_cache),
    Wrap(SAFETY, "huggingface_hub.hub_mixin:ModelHubMixin.save_pretrained", files.save_privately),
    Wrap(SAFETY, "huggingface_hub.repocard:RepoCard.save", files.save_privately),
    *(
        Wrap(SPEED, f"{_API}.{name}", _push, releases=releases, when=runs.blocks_uploads)
        for name, releases in _PUSHES.items()
    ),
    Wrap(
        SAFETY,
        "huggingface_hub.repository:Repository.git_push",
        _git_push,
        releases="<1",
        when=runs.blocks_uploads,
    ),
]
