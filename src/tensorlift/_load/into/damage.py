"""What a caller is told when a load fails midway."""

from tensorlift._text import listed


def tell_of_damage(error: BaseException, names: list[str], in_place: bool) -> None:
    error.unreliable = names  # type: ignore[attr-defined]
    if not in_place:
        return
    text = "The target may be partly loaded, and each of its tensors is wholly old or wholly new."
    if names:
        text = (
            f"The target is partly loaded, and these tensors are now unreliable: {listed(names)}. "
            "The error's `unreliable` lists them all."
        )
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}. {text.removesuffix('.')}"
        error.args = (error.errno, error.strerror)
    elif isinstance(error, Exception) and [type(arg) for arg in error.args] == [str]:
        error.args = (f"{error.args[0].removesuffix('.')}. {text}",)
    else:
        error.add_note(text)
