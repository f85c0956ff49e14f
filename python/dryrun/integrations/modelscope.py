"""ModelScope: weights are not downloaded, and a program that pushes carries on.

Since release 1.38, the package modelscope_hub does this work for modelscope.
"""

import inspect
import subprocess
from pathlib import Path
from typing import Any

from dryrun.integrations import downloads, hollow_files, hub_changes
from dryrun.patching import SAFETY, SPEED, Wrap, Wrapper
from dryrun.runs import blocks_uploads

# The program believes that it has created these, so it may clone them.
_never_created: set[str] = set()


def _download(
    original: Wrapper,
    manager: Any,
    repo_id: str,
    repo_type: str,
    file_path: str,
    revision: str,
    target: Path,
    **kwargs: Any,
) -> Any:
    file = (repo_id, repo_type, file_path, revision)
    agent = {"user-agent": manager._build_user_agent(kwargs.get("user_agent"))}
    if repo_type == "model" and downloads.serve_hollow(
        repo_id,
        file_path,
        target,
        kwargs.get("file_size"),
        lambda headers: manager._client.download_stream(*file, headers={**agent, **headers}),
    ):
        return target
    return original(manager, *file, target, **kwargs)


def _is_cached(original: Wrapper, target: Path, /, *args: Any, **kwargs: Any) -> Any:
    """A hollow file has another checksum, so it would be removed while another rank reads it."""
    return hollow_files.is_hollow(target) or original(target, *args, **kwargs)


def _download_before_1_38(
    original: Wrapper,
    url: str,
    file_meta: dict[str, Any],
    temporary_cache_dir: str,
    cache: Any,
    headers: dict[str, str],
    cookies: Any,
    **kwargs: Any,
) -> Any:
    import requests

    repo, is_model, _ = url.partition("/api/v1/models/")[::-1]
    path = Path(cache.get_root_location(), file_meta["Path"])
    if is_model and downloads.serve_hollow(
        repo.rpartition("/repo?")[0],
        file_meta["Path"],
        path,
        file_meta["Size"],
        lambda extra: requests.get(
            url, headers={**headers, **extra}, cookies=cookies, stream=True, timeout=60
        ),
    ):
        return str(path)
    return original(url, file_meta, temporary_cache_dir, cache, headers, cookies, **kwargs)


def _repository(method: Wrapper, *args: Any, **kwargs: Any) -> str:
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    return str(given.get("repo_id") or given.get("model_id"))


def _create(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """The request itself is blocked by its method."""
    _never_created.add(_repository(original, *args, **kwargs))
    return original(*args, **kwargs)


def _upload(original: Wrapper, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    hub_changes.record(_repository(original, *args, **kwargs))
    return {}


def _git(original: Wrapper, owner: Any, /, *args: str, **kwargs: Any) -> Any:
    """Skips a push, and makes an empty repository in place of one that was never created."""
    command, *rest = args[2:] if args[0] == "-C" else args
    place = args[:2] if args[0] == "-C" else ()
    url = next((word for word in rest if "://" in str(word)), "")
    repo = "/".join(url.removesuffix(".git").split("/")[-2:])
    if command == "push":
        hub_changes.record(repo or f"git push in {place[1] if place else kwargs.get('cwd')}")
        return subprocess.CompletedProcess(args, 0, "", "")
    if command == "clone" and repo in _never_created:
        folder = rest[rest.index(url) + 1]
        original(owner, *place, "init", folder, **kwargs)
        return original(owner, *place, "-C", folder, "remote", "add", "origin", url, **kwargs)
    return original(owner, *args, **kwargs)


_MANAGER = "modelscope_hub._download:DownloadManager"
_API = "modelscope_hub.api:HubApi"
_OLD_API = "modelscope.hub.api:HubApi"
_OLD = "<1.38"

PATCHES = [
    Wrap(SPEED, f"{_MANAGER}._download_with_resume", _download),
    Wrap(SPEED, f"{_MANAGER}._cache_hit", _is_cached),
    Wrap(SPEED, f"{_API}.create_repo", _create, when=blocks_uploads),
    Wrap(SPEED, f"{_API}.upload_file", _upload, when=blocks_uploads),
    Wrap(SPEED, f"{_API}.upload_folder", _upload, when=blocks_uploads),
    Wrap(SAFETY, "modelscope_hub._git:GitCommand._run", _git, when=blocks_uploads),
    Wrap(SPEED, "modelscope.hub.file_download:download_file", _download_before_1_38, releases=_OLD),
    Wrap(SPEED, f"{_OLD_API}.create_model", _create, releases=_OLD, when=blocks_uploads),
    *(
        Wrap(SPEED, f"{_OLD_API}.{name}", _upload, releases=_OLD, when=blocks_uploads)
        for name in ("push_model", "upload_file", "upload_folder")
    ),
    Wrap(
        SAFETY,
        "modelscope.hub.git:GitCommandWrapper._run_git_command",
        _git,
        releases=_OLD,
        when=blocks_uploads,
    ),
]
