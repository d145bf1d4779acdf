"""Sphinx's settings. `make docs` builds the manual."""

project = "Shoal"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
html_theme, html_title, html_show_copyright = "furo", "Shoal", False
autodoc_member_order, autodoc_typehints = "bysource", "none"
