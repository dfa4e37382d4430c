"""The keys of logger=wandb."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kernwerk._config.components import NAME
from kernwerk._errors import KernwerkError, check_choice

_LABELS = ("project", "entity", "group", "name", "notes", "job_type")
_LONGEST_TAG, _LONGEST_PROJECT, _LONGEST_TIMEOUT = 64, 128, 86400


@dataclass(frozen=True)
class WandbOptions:
    mode: str
    checkpoint: bool
    timeout: float
    #: Arguments of wandb.init.
    labels: dict[str, Any]

    @classmethod
    def checked(cls, logger: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in logger.items() if value is not None and key != NAME}
        for key in given:
            check_choice("logger setting", key, [*_LABELS, "tags", "mode", "checkpoint", "timeout"])
        mode, checkpoint = given.get("mode", "auto"), given.get("checkpoint", False)
        timeout, tags = given.get("timeout", 20), given.get("tags") or []
        check_choice("logger.mode", mode, ["auto", "online", "offline", "disabled"])
        if not isinstance(checkpoint, bool):
            raise KernwerkError(f"logger.checkpoint is {checkpoint!r}, but must be true or false.")
        if type(timeout) not in (int, float) or not 0 < timeout <= _LONGEST_TIMEOUT:
            raise KernwerkError(
                f"logger.timeout is {timeout!r}, but must be seconds, above 0 and up to {_LONGEST_TIMEOUT}."
            )
        labels: dict[str, Any] = {key: str(given[key]) for key in _LABELS if key in given}
        labels["tags"] = [str(tag) for tag in (tags if isinstance(tags, list) else [tags])] or None
        if not all(0 < len(tag) <= _LONGEST_TAG for tag in labels["tags"] or ()):
            raise KernwerkError(f"Each of logger.tags must have 1 to {_LONGEST_TAG} characters.")
        project = labels.get("project", "")
        if set(project) & set("/\\#?%:") or len(project) > _LONGEST_PROJECT:
            raise KernwerkError(
                f"logger.project is {project!r}, but wandb allows up to {_LONGEST_PROJECT} characters and "
                "none of / \\ # ? % :. A team's name goes in logger.entity."
            )
        return cls(mode, checkpoint, timeout, labels)
