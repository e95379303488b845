"""Compares today's modules with each release's record. It imports no framework."""

import json
from pathlib import Path

from released.snapshot import describe_module

RELEASES = sorted(it.parent for it in Path(__file__).parent.glob("*/interface.json"))
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def promised(release, part):
    entries = json.loads((release / "interface.json").read_text())
    return {key.partition(" ")[2]: it for key, it in entries.items() if key.split()[0] == part}


def is_kept(old, new):
    """A parameter may get another default, if the changelog has it as "`name=default`"."""
    name, had_default, _ = old.partition("=")
    changed = had_default and new.startswith(f"{name}=")
    return new == old or (changed and f"`{new}`" in CHANGELOG.read_text(encoding="utf-8"))


def assert_names_and_signatures_are_kept(module):
    present = describe_module(module)
    for release in RELEASES:
        for name, old in promised(release, module).items():
            where = f"{module}.{name} of {release.name}"
            assert name in present, where
            new = present[name]
            assert set(old.get("bases", ())) <= set(new.get("bases", ())), where
            if "parameters" in old:
                count, before, now = old["positional"], old["parameters"], new["parameters"]
                assert new["positional"] >= count, where
                assert all(map(is_kept, before[:count], now)), where
                for parameter in before:
                    assert any(is_kept(parameter, it) for it in now), f"{parameter} of {where}"
                assert all("=" in added for added in set(now) - set(before)), where
