"""`tensorlift convert`, which reshards, casts or repairs a checkpoint, or converts a pickle."""

from dataclasses import asdict
from typing import Annotated

import typer

from tensorlift._cli.convert.edits import Renaming, code_of
from tensorlift._cli.options import AsJson, Variant
from tensorlift._cli.output import count, on_terminal, say, say_json, warn
from tensorlift._encodings import PACKED
from tensorlift._format.checksums import CHECKSUM_KEYS, OWN_PREFIX
from tensorlift._format.state import STATE_KEY
from tensorlift._text import byte_count, listed, size, without_secrets

_SUMMED = ("files", "tensors", "bytes")


def _dtype_code(name: str) -> str:
    if code := code_of(name):
        return code
    raise typer.BadParameter("it takes float16, bfloat16, float32 or float64")


def _byte_count(text: str) -> int:
    if nbytes := byte_count(text):
        return nbytes
    raise typer.BadParameter("it takes a size such as 500MB, 5GB or 2GiB")


def _setting(text: str) -> str:
    if "=" not in text:
        raise typer.BadParameter("it takes KEY=VALUE")
    _check_not_ours(text.partition("=")[0])
    return text


def _unsetting(glob: str) -> str:
    if glob != STATE_KEY:
        _check_not_ours(glob)
    return glob


def _check_not_ours(key: str) -> None:
    if key in CHECKSUM_KEYS:
        raise typer.BadParameter("that key is written by --checksums, and --no-checksums drops it")
    if key == PACKED.key:
        raise typer.BadParameter("that key is written by --pack, and --unpack drops it")
    if key.startswith(OWN_PREFIX):
        raise typer.BadParameter(
            f"loads depend on the keys that start with {OWN_PREFIX!r}. Only --unset {STATE_KEY} "
            "is taken, which makes plain weights of a training state"
        )


def convert(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="A checkpoint, or its files. May be .bin, .pt or .ckpt."
        ),
    ],
    destination: Annotated[
        str,
        typer.Argument(metavar="DST", help="A .safetensors file, or a folder. May be in a bucket."),
    ],
    dtype: Annotated[
        str | None,
        typer.Option(parser=_dtype_code, metavar="NAME", help="Cast floats of 16 bits and more."),
    ] = None,
    allow_overflow: Annotated[
        bool, typer.Option("--allow-overflow", help="Let a cast make large values infinite.")
    ] = False,
    cast_all: Annotated[
        bool,
        typer.Option("--cast-all", help="Also cast a state, or what a model keeps in float32."),
    ] = False,
    max_shard_size: Annotated[
        int | None,
        typer.Option(parser=_byte_count, metavar="SIZE", help="For a folder. Default: 5GB."),
    ] = None,
    checksums: Annotated[
        bool | None,
        typer.Option(help="Add checksums, or drop them unchecked. Default: as in SRC, or --pack."),
    ] = None,
    pack: Annotated[
        bool | None,
        typer.Option(
            "--pack/--unpack",
            help="Store weights packed, or plain. Default: as in SRC.",
        ),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="CHECKPOINT", help="Store only what has changed since this one."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", parser=_setting, metavar="KEY=VALUE", help="Set metadata."),
    ] = None,
    unset: Annotated[
        list[str] | None,
        typer.Option(parser=_unsetting, metavar="GLOB", help="Drop the metadata that matches."),
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep only tensors that match.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave out tensors that match.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Change a name or its start. Both may hold stars."),
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Drop bytes that follow the last tensor.")
    ] = False,
    key: Annotated[
        str | None, typer.Option(help="The entry of a pickle to take, or '' for all.")
    ] = None,
    variant: Variant = None,
    from_stem: Annotated[
        str | None, typer.Option(help="Picks a checkpoint in SRC by stem.")
    ] = None,
    from_base: Annotated[
        str | None, typer.Option(help="Where the base of the delta SRC is, if it has moved.")
    ] = None,
    to_variant: Annotated[str | None, typer.Option(help="Goes into DST's file names.")] = None,
    stem: Annotated[str | None, typer.Option(help="What DST's file names start with.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a checkpoint at DST.")] = False,
    as_json: AsJson = False,
) -> None:
    """Reshard, merge, cast, edit or repair a checkpoint or a whole folder, or convert a pickle."""
    from tensorlift._cli.convert import rewrite
    from tensorlift._cli.convert.destination import as_folder, destination_at
    from tensorlift._cli.convert.folder import convert_all
    from tensorlift._save.plan import DEFAULT_SHARD_BYTES

    if max_shard_size and not destination_at(destination).naming:
        raise typer.BadParameter("--max-shard-size needs a folder for DST, not one file")
    if base is not None and (pack or checksums is False or not base):
        raise typer.BadParameter("--base takes a checkpoint, and neither --pack nor --no-checksums")
    metadata: dict[str, str | None] = dict.fromkeys(unset or ())
    metadata.update(setting.partition("=")[::2] for setting in settings or ())
    how = rewrite.Conversion(
        variant=variant,
        from_stem=from_stem,
        from_base=from_base,
        renaming=Renaming(include or (), exclude or (), rename or ()),
        key=key,
        repair=repair,
        dtype=dtype,
        allow_overflow=allow_overflow,
        cast_all=cast_all,
        metadata=metadata,
        checksums=checksums,
        pack=pack,
        base=base,
        max_shard_bytes=max_shard_size or DEFAULT_SHARD_BYTES,
        stem=stem,
        new_variant=to_variant,
        force=force,
        progress=on_terminal(),
    )
    parts, copied, notes = convert_all(sources, destination, how)
    notes = [note.removesuffix(".") for note in notes]
    for note in notes:
        warn(f"{note}.")
    if as_json:
        document = asdict(parts[0]) | {"notes": notes}
        if len(parts) > 1:
            totals = {key: sum(getattr(it, key) for it in parts) for key in _SUMMED}
            document |= totals | {"location": as_folder(without_secrets(destination))}
            document["checksums"] = all(it.checksums for it in parts)
            document["packed"] = any(it.packed for it in parts)
            document["checkpoints"] = list(map(asdict, parts))
        say_json(document)
        return
    for done in parts:
        amounts = f"{count(done.tensors, 'tensor')} in {count(done.files, 'file')}"
        extras = ", packed" * done.packed + ", with checksums" * done.checksums
        say(f"{done.location}: {amounts}, {size(done.bytes)}{extras}")
    if copied:
        say(f"Copied {listed(copied)}")
