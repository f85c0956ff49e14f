"""No change reaches a Hub, which here is a server on 127.0.0.1. Controls show that it would."""

import subprocess

import pytest
from local_servers import Server, confined

CHANGES = """
    import asyncio, os, huggingface_hub as hub, requests
    api = hub.HfApi(endpoint=os.environ["OTHER"])
    api.move_repo("me/model", "me/moved")
    api.add_space_variable("me/space", "KEY", "value")
    api.delete_repo("me/model")
    api.update_repo_settings("me/model", private=True)
    requests.patch(hub.constants.ENDPOINT + "/api/by-hand?token=secret").raise_for_status()
    if hasattr(api, "delete_bucket"):
        api.delete_bucket("me/bucket")
        asyncio.run(hub.get_async_session().delete(hub.constants.ENDPOINT + "/api/async"))
"""


def blocked(result, action):
    return {row["target"] for row in result.report["diverted"] if row["action"] == action}


def test_changes_are_blocked_by_method_unless_allowed(shell, hub, variables):
    with Server() as other:
        variables["OTHER"] = other.url
        result = shell.run(confined(CHANGES), **variables)
        assert not hub.changes and not other.changes, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        shell.run(confined(CHANGES), "--allow-uploads", **variables)
    assert len(other.changes) >= 4 and "PATCH /api/by-hand" in hub.changes
    assert blocked(result, "Hub change") == {
        change.replace(" ", f" 127.0.0.1:{server.server_port}")
        for server in (hub, other)
        for change in server.changes
    }


def test_reads_and_other_services_are_reached_by_post(shell, hub, variables):
    (hub.folder / "config.json").write_text("{}")
    with Server() as other:
        source = f"""
            import huggingface_hub as hub, requests
            assert hub.get_paths_info("me/model", ["config.json"])[0].size == 2
            requests.post("{other.url}/reward")
            hub.InferenceClient("{other.url}/served").feature_extraction("text")
        """
        result = shell.run(confined(source), **variables)
    assert hub.changes == ["POST /api/models/me/model/paths-info/main"], result.stderr
    assert other.changes == ["POST /reward", "POST /served"]


def test_what_needs_the_hubs_answer_says_why_it_has_none(shell, hub, variables):
    source = """
        import huggingface_hub as hub, hf_xet, pytest
        with pytest.raises(KeyError, match="--allow-uploads"):
            hub.create_discussion("me/model", "title")
        with pytest.raises(PermissionError, match="--allow-uploads"):
            hf_xet.XetSession.new_upload_commit(None)
        print("explained")
    """
    result = shell.run(confined(source), **variables)
    assert "explained" in result.stdout, result.stderr
    assert not hub.changes


def test_a_program_that_pushes_carries_on(shell, hub, variables):
    source = """
        import datasets, huggingface_hub as hub, torch, transformers
        assert hub.create_repo("me/new").repo_id == "me/new"
        hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/file").commit_url
        hub.upload_folder(folder_path=".", repo_id="me/folder", run_as_future=True).result()
        if hasattr(hub, "create_bucket"):
            hub.create_bucket("me/new")
            hub.batch_bucket_files("me/new", add=[(b"x", "x")], delete=["y"])
        datasets.Dataset.from_dict({"a": [1]}).push_to_hub("me/rows")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=24))
        model.push_to_hub("me/pushed")
        arguments = transformers.TrainingArguments(
            "out", max_steps=2, save_steps=1, push_to_hub=True, hub_model_id="me/trained"
        )
        rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 16
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        trainer.push_to_hub()
    """
    result = shell.run(confined(source), **variables)
    assert result.status == 0, result.stderr
    assert set(hub.changes) <= {"POST /api/validate-yaml"}
    names = ("new", "file", "folder", "rows", "pushed", "trained")
    assert blocked(result, "Hub push") == {f"me/{name}" for name in names}


def test_modelscope_pushes_nothing(shell, hub, variables):
    pytest.importorskip("modelscope")
    (shell.folder / "out").mkdir()
    (shell.folder / "out/configuration.json").write_text("{}")
    start = """
        import modelscope, os
        from modelscope.hub.repository import Repository
        api = modelscope.HubApi()
        api.login("made-up")
        api.create_model("me/new", visibility=1)
    """
    # ms-swift clones the new repository, and pushes to it with Git before it uploads.
    rest = """
        clone = Repository(os.path.abspath("clone"), "me/new")
        clone.add_lfs_type("*.bin")
        clone.push("Track weights")
        assert modelscope.push_to_hub("me/folder", "out", "made-up")
        api.upload_file(repo_id="me/file", path_or_fileobj=b"x", path_in_repo="x")
        print("carried on")
    """
    result = shell.run(confined(start + rest), **variables)
    assert "carried on" in result.stdout, result.stderr
    assert set(hub.changes) == {"POST /api/v1/login"}
    assert not [request for request in hub.requests if ".git" in request.route]
    assert blocked(result, "Hub push") == {"me/new", "me/folder", "me/file"}
    shell.python("-c", confined(start), **variables)
    assert "POST /api/v1/models" in hub.changes


def test_git_does_not_push(shell, hub, variables):
    git = ["git", "-c", "user.name=me", "-c", "user.email=me@localhost"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *command], cwd=shell.folder, check=True, capture_output=True)
    source = f"import os; os.system('git push {hub.url}/me/model HEAD')"
    assert "a-dry-run-does-not-push" in shell.run(source, **variables).stderr
    assert not hub.requests
    shell.run(source, "--allow-uploads", **variables)
    assert hub.requests[0].query == {"service": ["git-receive-pack"]}
