"""A Sphinx extension: each file or folder of the repository that the manual links to becomes a page of the site."""

import html
from pathlib import Path

from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, find_lexer_class_for_filename
from sphinx import addnodes

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent

linked: set[Path] = set()


def page_of(path):
    return f"source/{path.relative_to(ROOT).as_posix()}"


def redirect_links(app, doctree):
    """MyST would offer a file as a download, and knows no folders. A missing one is left for it to report."""
    for link in [*doctree.findall(addnodes.download_reference), *doctree.findall(addnodes.pending_xref)]:
        if link["reftype"] != "myst":
            continue
        target = link["reftarget"].partition("#")[0] + (".md" if link.get("refdomain") == "doc" else "")
        path = (app.env.doc2path(app.env.docname).parent / target).resolve()
        if path.exists() and path.is_relative_to(ROOT) and not path.is_relative_to(DOCS):
            linked.add(path)
            address = app.builder.get_relative_uri(app.env.docname, page_of(path))
            link.replace_self(nodes.reference("", "", *link.children, refuri=address, internal=True))


def source_pages(app):
    for path in sorted(linked):
        if path.is_dir():
            text = "\n".join(sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__"))
        else:
            text = path.read_text("utf-8")
        lexer = find_lexer_class_for_filename(path.name) or TextLexer
        title = html.escape(path.relative_to(ROOT).as_posix())
        body = f"<h1>{title}</h1>{highlight(text, lexer(), HtmlFormatter())}"
        yield page_of(path), {"title": title, "body": body}, "page.html"


def setup(app):
    app.connect("doctree-read", redirect_links, priority=100)  # Before Sphinx collects the downloads.
    app.connect("html-collect-pages", source_pages)
