"""The Trainer's output folder: which of its checkpoints are whole, and which are kept."""

import re
from pathlib import Path

from tensorlift._integrations.checkpoints.staged import PREFIX, finish_commit, remove_folder
from tensorlift._os.files import sync_folder

TRAINER_STATE = "trainer_state.json"  # The Trainer writes it last.


def checkpoints_in(run: Path) -> dict[Path, int]:
    """With their steps, from the lowest."""
    matches = ((it, re.fullmatch("checkpoint-([0-9]+)", it.name)) for it in run.iterdir())
    steps = {path: int(match[1]) for path, match in matches if match and path.is_dir()}
    return dict(sorted(steps.items(), key=lambda it: it[1]))


def mark_unfinished(checkpoint: Path) -> None:
    """While callbacks add their files. The mark lies outside, since they may upload the folder."""
    _mark(checkpoint).touch()
    sync_folder(str(checkpoint.parent))


def mark_finished(checkpoint: Path) -> None:
    if _mark(checkpoint).exists():
        _mark(checkpoint).unlink(missing_ok=True)
        sync_folder(str(checkpoint.parent))


def last_checkpoint(run: Path) -> Path | None:
    """The whole one of the highest step. Failing that, one that lacks only a callback's files."""
    found = []
    for checkpoint in reversed(checkpoints_in(run)):
        finish_commit(checkpoint, TRAINER_STATE)
        if _is_whole(checkpoint):
            return checkpoint
        if (checkpoint / TRAINER_STATE).exists():
            found.append(checkpoint)
    return found[0] if found else None


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Keeps as many as the Trainer would, but counts only whole checkpoints."""
    if not limit or limit < 0:
        return
    if newest not in (steps := checkpoints_in(newest.parent)):
        return  # A callback has moved it away.
    kept = {it for it in steps if it == newest or (best and it.name == Path(best).name)}
    # A run that has gone back to an earlier step has its newest checkpoints below older ones.
    times = {it: it.stat().st_mtime for it in steps if it not in kept}
    others = sorted(times, key=lambda it: (times[it], steps[it]), reverse=True)
    kept.update([it for it in others if _is_whole(it)][: max(0, limit - len(kept))])
    for checkpoint in others:
        # A callback may be writing into the folder of a step that is still to be saved.
        is_ahead = steps[checkpoint] > steps[newest] and not (checkpoint / TRAINER_STATE).exists()
        if checkpoint not in kept and not is_ahead:
            remove_folder(checkpoint)
            mark_finished(checkpoint)


def _is_whole(checkpoint: Path) -> bool:
    return (checkpoint / TRAINER_STATE).exists() and not _mark(checkpoint).exists()


def _mark(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{PREFIX}{checkpoint.name}.unfinished")
