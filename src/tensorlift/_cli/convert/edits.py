"""What a conversion changes: the set of tensors, their dtypes, and the metadata about them."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tensorlift._format.dtypes import CASTABLE, DTYPES
from tensorlift._format.layout import Spec
from tensorlift._text import listed, printable, quoted

DTYPE_NAMES = {
    "F16": ("float16", "fp16", "f16", "half"),
    "BF16": ("bfloat16", "bf16"),
    "F32": ("float32", "fp32", "f32", "float"),
    "F64": ("float64", "fp64", "f64", "double"),
}

# The last part of the name of a tensor that decodes quantised weights.
_SCALE = re.compile(
    r"(?i)(.*_)?(w?scales?|zeros?|zero_point|absmax|amax|quant_map|scb|biases)(_\w+)?"
)
# These belong to quantised weights even where none stands beside them, as in an fp8 KV cache.
_SURE_SCALE = re.compile(r"(weight|input|output|[qkv]|kv|prob)_(global_)?scale\w*|_amax")
# Of kohya's trainers and of the ModelSpec. Keys such as ss_sd_model_hash are about other files.
_HASH_OF_DATA = re.compile(r"sshs_\w*hash|modelspec\.hash_\w+")
_PRECISION = re.compile(r"(modelspec\.)?((torch_)?dtype|precision)")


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

    def new_name(self, name: str) -> str | None:
        """None for a tensor to leave out."""
        included = self._matches("--include", self._include, name) or not self._include
        if self._matches("--exclude", self._exclude, name) or not included:
            return None
        for rule, (pattern, template) in self._rules.items():
            if found := pattern.fullmatch(name):
                self.unmatched.pop(("--rename", rule), None)
                return template.format(*found.groups())
        return name

    def apply(self, location: str, names: Collection[str]) -> dict[str, str]:
        """From each new name to the source's."""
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
        return old_names

    def check_all_matched(self, location: str) -> Iterator[str]:
        """Raises for what is probably a typing error, and yields notes on the harmless rest."""
        for flag, text in self.unmatched:
            cause = f"{printable(location)}: {flag} {quoted(text)} matches no tensor"
            if flag != "--exclude":
                raise ValueError(f"{cause}. `tensorlift inspect --flat` lists the names.")
            yield cause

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


def find_scales(specs: Mapping[str, Spec]) -> list[str]:
    """The floats that decode quantised weights. Rounding one of them spoils a whole block."""
    quantised = {name for name, it in specs.items() if _is_quantised(it.dtype)}
    owners = quantised | {name.rpartition(".")[0] for name in quantised}

    def is_scale(name: str) -> bool:
        owner, _, last = name.rpartition(".")
        return bool(_SURE_SCALE.fullmatch(last) or (owner in owners and _SCALE.fullmatch(last)))

    return [
        name for name, it in specs.items() if quantised and it.dtype in CASTABLE and is_scale(name)
    ]


@functools.cache
def _is_quantised(code: str) -> bool:
    return code not in CASTABLE and code != "BOOL" and DTYPES[code].bits <= 32


def stale_keys(
    metadata: Iterable[Mapping[str, str]], *, same_data: bool, dtype: str | None
) -> list[str]:
    """The keys, of any of the source's files, that describe the data as it no longer is."""
    stale = {
        key
        for of_one in metadata
        for key, value in of_one.items()
        if (not same_data and _HASH_OF_DATA.fullmatch(key))
        or (dtype and _PRECISION.fullmatch(key) and code_of(value) not in (None, dtype))
    }
    return sorted(stale)


def follow_names(
    metadata: Mapping[str, str], names: Collection[str], renaming: Renaming
) -> tuple[dict[str, str], list[str]]:
    """The metadata with its keys about tensors renamed, and those whose tensors are gone.

    Such a key is a tensor's name, or the record of a tie: a name whose value is a tensor's name.
    """
    kept, gone = {}, []
    for key, value in metadata.items():
        tie = key not in names and value in names and key != "format"
        new_key = renaming.new_name(key) if tie or key in names else key
        new_value = renaming.new_name(value) if tie else value
        if new_key is None or new_value is None:
            gone.append(key)
        else:
            kept[new_key] = new_value
    return kept, gone
