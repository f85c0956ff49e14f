"""The Hugging Face Hub: weights are not downloaded, and nothing is pushed."""

import concurrent.futures
from pathlib import Path
from typing import Any

from dryrun import files, runs
from dryrun.patching import (
    SAFETY,
    SPEED,
    Wrap,
    Wrapper,
)

_COMMITS = (
    "create_commit",
    "upload_file",
    "upload_folder",
    "delete_file",
    "delete_files",
    "delete_folder",
)
_OTHER_CHANGES = (
    "create_branch",
    "create_tag",
    "delete_branch",
    "delete_repo",
    "delete_tag",
    "preupload_lfs_files",
    "super_squash_history",
    "update_repo_settings",
)


def _download(original: Wrapper, repo_id: str, filename: str, **kwargs: Any) -> Any:
    is_model = kwargs.get("repo_type") in (None, "model")
    if not (is_model and filename.endswith(".safetensors")) or kwargs.get("dry_run"):
        return original(repo_id, filename, **kwargs)
    import huggingface_hub

    if kwargs.get("local_files_only") or huggingface_hub.is_offline_mode():
        return original(repo_id, filename, **kwargs)
    plan = original(repo_id, filename, **{**kwargs, "dry_run": True})
    path = Path(plan.local_path)
    if not (plan.is_cached or path.exists()):
        api = huggingface_hub.HfApi(endpoint=kwargs.get("endpoint"), token=kwargs.get("token"))
        header = api.parse_safetensors_file_metadata(
            repo_id, plan.filename, revision=plan.commit_hash
        )
        _write_hollow(path, header)
        runs.current().record_diversion("download", f"{repo_id}/{plan.filename}")
    return str(path) if path.exists() else original(repo_id, filename, **kwargs)


def _write_hollow(path: Path, header: Any) -> None:
    """The cache seems to hold the file, and really stays without it."""
    from dryrun.integrations import hollow_weights

    entries = {name: (tensor.dtype, tensor.shape) for name, tensor in header.tensors.items()}
    hollow_weights.write_entries(files.private_file(path), entries, header.metadata, {})


def _blocked(original: Wrapper, api: Any, /, *args: Any, **kwargs: Any) -> Any:
    from huggingface_hub import CommitInfo, RepoUrl

    repo = kwargs.get("repo_id") or args[0]
    runs.current().record_diversion("Hub push", repo)
    url = f"{api.endpoint}/{repo if '/' in repo else f'dryrun/{repo}'}"
    result = None
    if original.__name__ == "create_repo":
        result = RepoUrl(url, endpoint=api.endpoint)
    elif original.__name__ in _COMMITS:
        result = CommitInfo(f"{url}/commit/0", "dry run", "", "0", _endpoint=api.endpoint)
    if not kwargs.get("run_as_future"):
        return result
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(result)
    return future


def skip_push(_original: Wrapper, _self: Any, /, *args: Any, **kwargs: Any) -> None:
    """Replaces a push_to_hub, which would serialise everything and read a repository never made."""
    runs.current().record_diversion("Hub push", kwargs.get("repo_id") or args[0])


_API = "huggingface_hub.hf_api:HfApi"

PATCHES = [
    Wrap(SPEED, "huggingface_hub.file_download:hf_hub_download", _download),
    Wrap(SAFETY, "huggingface_hub.hub_mixin:ModelHubMixin.save_pretrained", files.save_privately),
    Wrap(SAFETY, "huggingface_hub.repocard:RepoCard.save", files.save_privately),
    *(
        Wrap(SAFETY, f"{_API}.{name}", _blocked, when=runs.blocks_uploads)
        for name in ("create_repo", *_COMMITS, *_OTHER_CHANGES)
    ),
    Wrap(SAFETY, f"{_API}.upload_large_folder", _blocked, releases="<2", when=runs.blocks_uploads),
]
