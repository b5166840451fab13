"""A MkDocs hook: each example or header that the manual links to becomes a page, so that the site needs no checkout."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"\]\(\.\./((?:examples|src)/[^)]+)\)")


def on_files(files, config):
    for path in sorted({path for page in files.documentation_pages() for path in LINK.findall(page.content_string)}):
        content = (
            f"# {path}\n\n````{'python' if path.endswith('.py') else 'c'}\n{(ROOT / path).read_text('utf-8')}````\n"
        )
        files.append(File.generated(config, f"{path}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, **_):
    return LINK.sub(r"](\1.md)", markdown)
