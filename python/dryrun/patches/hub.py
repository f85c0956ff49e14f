"""The Hugging Face Hub: weights are not downloaded, and nothing is pushed."""

import concurrent.futures
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dryrun import session
from dryrun.overlay import Overlay
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]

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
    "upload_large_folder",
)


def skip_weights(patcher: Patcher, overlay: Overlay) -> None:
    def download(original: _Function, repo_id: str, filename: str, **kwargs: Any) -> Any:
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
            _write_stand_in(path, header, overlay)
            session.current().record_diversion("download", f"{repo_id}/{plan.filename}")
        return str(path) if path.exists() else original(repo_id, filename, **kwargs)

    patcher.wrap_on_import("huggingface_hub.file_download:hf_hub_download", download)


def _write_stand_in(path: Path, header: Any, overlay: Overlay) -> None:
    """The cache seems to hold the file, and really stays without it."""
    from dryrun.pytorch import stand_ins

    with overlay.bypassed():
        shadow = Path(overlay.shadow(str(path.resolve())))
        shadow.parent.mkdir(parents=True, exist_ok=True)
        entries = {name: (tensor.dtype, tensor.shape) for name, tensor in header.tensors.items()}
        stand_ins.write_entries(shadow, entries, header.metadata, {})


def block_pushes(patcher: Patcher) -> None:
    def blocked(original: _Function, api: Any, /, *args: Any, **kwargs: Any) -> Any:
        from huggingface_hub import CommitInfo, RepoUrl

        repo = kwargs.get("repo_id") or args[0]
        session.current().record_diversion("Hub push", repo)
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

    for name in ("create_repo", *_COMMITS, *_OTHER_CHANGES):
        patcher.wrap_on_import(f"huggingface_hub.hf_api:HfApi.{name}", blocked)

    def skip(_original: _Function, _self: Any, /, *args: Any, **kwargs: Any) -> None:
        # These would first serialise everything, and read the repository that was never made.
        session.current().record_diversion("Hub push", kwargs.get("repo_id") or args[0])

    for owner in (
        "datasets.arrow_dataset:Dataset",
        "datasets.dataset_dict:DatasetDict",
        "diffusers.utils.hub_utils:PushToHubMixin",
        "transformers.utils.hub:PushToHubMixin",
    ):
        patcher.wrap_on_import(f"{owner}.push_to_hub", skip)
