"""Sphinx's settings for the manual. `make docs` builds it, and treats every warning as an error."""

import sys
from pathlib import Path

import covey

sys.path.append(str(Path(__file__).parent))

project, release = "covey", covey.__version__
root_doc = "contents"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "api_pages", "source_links"]

myst_heading_anchors = 6  # The anchors that GitHub makes, so that a link works in both places.
smartquotes = False  # They would turn the hyphens of a flag into a dash.

default_role = "code"
add_module_names = False
autodoc_inherit_docstrings = False  # Those of torch and Lightning link into their own sites.
autodoc_member_order = "bysource"
maximum_signature_line_length = 100
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"covey {release}"
html_copy_source = html_show_copyright = False
