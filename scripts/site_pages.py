"""MkDocs hooks: the site's pages that come from files outside docs/, and from the docstrings."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")


def page_of(path):
    """Where the site shows a file that is named from the repository's root."""
    return {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}.get(path, f"files/{path}.md")


def on_files(files, config):
    def add(name, text):
        files.append(File.generated(config, name, content=text))

    pages = [file.content_string for file in files.documentation_pages()]
    for path in {path for page in pages for path in OUTSIDE.findall(page)}:
        if page_of(path).startswith("files/"):
            language = "python" if path.endswith(".py") else "text"
            add(page_of(path), f"# `{path}`\n\n````{language}\n{(ROOT / path).read_text()}````\n")
    for path in ("README.md", "CHANGELOG.md"):
        text = (ROOT / path).read_text(encoding="utf-8")
        add(
            page_of(path), text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        )
    promised = (ROOT / "tests/support/public_api.txt").read_text().splitlines()
    for module in {line.partition(":")[0] for line in promised}:
        names = {
            re.split(r"[:.(]", line[len(module) :])[1]
            for line in promised
            if line.startswith(f"{module}:")
        }
        parts = (_signatures(module, name, promised) for name in sorted(names, key=str.lower))
        add(f"api/{module}.md", "\n".join([f"# `{module}`\n", *parts]))
    return files


def _signatures(module, name, promised):
    """Only the members that are promised to users."""
    found = (re.match(rf"{module}:{name}\.(\w+)", line) for line in promised)
    members = sorted({one[1] for one in found if one and not one[1].startswith("_")})
    text = f"::: {module}.{name}\n    options:\n      members: {members}\n"
    # Its base class has no page of its own.
    return f"{text}      inherited_members: {members}\n" if name == "Tracker" else text


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("files/"):
        return markdown
    markdown = markdown.replace(r"\|", "|")  # in a table's code, only GitHub needs the backslash
    return OUTSIDE.sub(lambda link: f"]({page_of(link[1])}", markdown)
