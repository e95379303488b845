"""A MkDocs hook that adds the pages outside docs/ to the site.

Links are written for the repository. On the site, docs/ and the top folder are one folder.
"""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTSIDE_DOCS = ["README.md", "CHANGELOG.md", "SECURITY.md", "LICENSE", "examples/*.*"]


def on_files(files, config):
    for path in (it for pattern in OUTSIDE_DOCS for it in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("examples/"):
        return markdown.replace("](../docs/", "](../")
    return markdown.replace("](docs/", "](").replace("](../", "](")
