"""Keeps an audit out of the hub and the trackers, also where the script names a server itself."""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any

from ..patches import Function, argument, around, on_import
from ..settings import mark

_HUB_WRITERS = (
    "create_repo",
    "delete_repo",
    "create_branch",
    "delete_branch",
    "create_tag",
    "delete_tag",
    "create_commit",
    "preupload_lfs_files",
    "upload_file",
    "upload_folder",
    "upload_large_folder",
    "delete_file",
    "delete_files",
    "delete_folder",
    "super_squash_history",
    "create_bucket",
    "batch_bucket_files",
    "sync_bucket",
)


def install() -> None:
    on_import("huggingface_hub.hf_api", _silence_hub)
    on_import("wandb", _silence_wandb)
    on_import("mlflow", _silence_mlflow)


class _Unsent(str):
    """Stands in for a repository's address or a commit's."""

    @property
    def repo_id(self) -> str:
        return str(self)


def _silence_hub(module: Any) -> None:
    @around(module.HfApi, *_HUB_WRITERS)
    def skip(original: Function, api: Any, *args: Any, **kwargs: Any) -> Any:
        mark("off-uploads")
        answer = _Unsent(argument(args, kwargs, 0, "repo_id", ""))
        if not kwargs.get("run_as_future"):
            return answer
        future: Future[str] = Future()
        future.set_result(answer)
        return future

    for name in _HUB_WRITERS:  # the module's own functions are bound to the old methods
        if hasattr(getattr(module, name, None), "__self__"):
            setattr(module, name, getattr(getattr(module, name).__self__, name))


def _silence_wandb(module: Any) -> None:
    @around(module, "init")
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})


def _silence_mlflow(module: Any) -> None:
    @around(module, "set_tracking_uri")
    def keep_local(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(os.environ["MLFLOW_TRACKING_URI"])
