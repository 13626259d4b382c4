"""Fills a folder so that a failure leaves no half of a checkpoint, and nobody's file is overwritten."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DRAFT = ".quiet-attention-draft-"


def check_empty(folder: Path) -> None:
    """A draft does not count, since an export that is killed leaves its own behind."""
    if folder.exists() and not (folder.is_dir() and all(x.name.startswith(_DRAFT) for x in folder.iterdir())):
        raise FileExistsError(f"path must be a new or empty folder, got {str(folder)!r}")


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write in. Its files move to `folder` if all goes well.

    The draft lies inside `folder`, which may be a mount point and so cannot be replaced as a whole.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder))
    try:
        yield draft
        check_empty(folder)  # Someone may have saved there in the meantime.
        _move_files(draft, folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        raise
    # Any other draft is that of an export that was killed, or of one that will now find the folder taken.
    for leftover in folder.glob(f"{_DRAFT}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _move_files(draft: Path, folder: Path) -> None:
    with contextlib.ExitStack() as undo:
        # The config comes last, so that no reader takes the folder for a checkpoint before it is whole.
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == "config.json"):
            target = folder / entry.name
            if entry.is_file():  # A rename would overwrite a file, so claim the name first.
                target.touch(exist_ok=False)
            entry.replace(target)
            undo.callback(target.replace, entry)
        undo.pop_all()
