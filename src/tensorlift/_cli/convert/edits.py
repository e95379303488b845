"""The rules of a command line, and the names of tensors, keys and dtypes that they match."""

import fnmatch
import re
from collections.abc import Collection, Sequence

from tensorlift._format.checksums import OWN_PREFIX
from tensorlift._text import listed, printable, quoted

DTYPE_NAMES = {
    "F16": ("float16", "fp16", "f16", "half"),
    "BF16": ("bfloat16", "bf16"),
    "F32": ("float32", "fp32", "f32", "float"),
    "F64": ("float64", "fp64", "f64", "double"),
}


def code_of(dtype_name: str) -> str | None:
    name = dtype_name.lower().removeprefix("torch.")
    return next((code for code, names in DTYPE_NAMES.items() if name in names), None)


class Renaming:
    """`--include`, `--exclude` and `--rename`, all of which look at the source's names."""

    def __init__(
        self, include: Sequence[str] = (), exclude: Sequence[str] = (), rename: Sequence[str] = ()
    ) -> None:
        self._include, self._exclude = include, exclude
        self._rules = {rule: _compiled(rule) for rule in rename}
        given = {"--include": include, "--exclude": exclude, "--rename": rename}
        # Those that have matched no name so far, in any checkpoint.
        self.unmatched = {(flag, it): None for flag, texts in given.items() for it in texts}

    def __repr__(self) -> str:
        return f"Renaming({list(self._include)}, {list(self._exclude)}, {list(self._rules)})"

    def new_name(self, name: str) -> str | None:
        """The tensor's name in the result, or None if it is left out."""
        included = self._matches("--include", self._include, name) or not self._include
        if self._matches("--exclude", self._exclude, name) or not included:
            return None
        for rule, (pattern, template) in self._rules.items():
            if found := pattern.fullmatch(name):
                self.unmatched.pop(("--rename", rule), None)
                return template.format(*found.groups())
        return name

    def apply(self, location: str, names: Collection[str]) -> dict[str, str]:
        """From each name that stays to its new name."""
        old_names: dict[str, str] = {}
        for name in names:
            if (new := self.new_name(name)) is not None and old_names.setdefault(new, name) != name:
                raise ValueError(
                    f"{printable(location)}: --rename would give both {quoted(old_names[new])} "
                    f"and {quoted(name)} the name {quoted(new)}."
                )
        if names and not old_names:
            raise ValueError(
                f"{printable(location)}: --include and --exclude leave none of its tensors, "
                f"{listed(names)}."
            )
        return {old: new for new, old in old_names.items()}

    def check_all_matched(self, location: str) -> None:
        for flag, text in self.unmatched:
            raise ValueError(
                f"{printable(location)}: {flag} {quoted(text)} matches no tensor. `tensorlift "
                "inspect --flat` lists the names."
            )

    def _matches(self, flag: str, globs: Sequence[str], name: str) -> bool:
        matching = [it for it in globs if it == name or fnmatch.fnmatchcase(name, it)]
        for glob in matching:
            self.unmatched.pop((flag, glob), None)
        return bool(matching)


def _compiled(rule: str) -> tuple[re.Pattern[str], str]:
    """A pattern for whole names, and a template that takes its groups."""
    old, equals, new = rule.partition("=")
    if not equals or new.count("*") > old.count("*"):
        raise ValueError(
            f"--rename takes OLD=NEW, with no more stars in NEW than in OLD, not {quoted(rule)}."
        )
    template = new.replace("{", "{{").replace("}", "}}").replace("*", "{}")
    pattern = "(.*?)".join(map(re.escape, old.split("*")))
    if "*" not in old:
        pattern += "(.*)" if old[-1:] in ("", ".") else r"(|\..*)"
        template += "{}"
    return re.compile(pattern, re.DOTALL), template


def keys_matching(glob: str, keys: Collection[str], ties: Collection[str]) -> set[str]:
    """The keys that `--unset` drops. Ties and our own records match only by their full name."""
    plain = (it for it in keys if it not in ties and not it.startswith(OWN_PREFIX))
    return {it for it in plain if fnmatch.fnmatchcase(it, glob)} | {glob}.intersection(keys)
