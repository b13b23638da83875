"""Sphinx's settings."""

from importlib import import_module
from inspect import ismodule

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.logging import getLogger

from pyg_univgnn import __version__

project, release, author = "pyg_univgnn", __version__, "The pyg_univgnn developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
html_title, html_static_path, html_css_files = project, ["tables.css"], ["tables.css"]

myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 4

napoleon_custom_sections, napoleon_use_ivar = ["Shapes"], True
autodoc_typehints, autodoc_inherit_docstrings = "none", False
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": "extra_repr, register_forward_hook, sampler",
    # All that a class inherits, but from these.
    "inherited-members": "Module, MessagePassing, BaseTransform, Dataset, InMemoryDataset, "
    "Sequence, tuple",
}


def warn_of_missing_names(_: Sphinx, env: BuildEnvironment, module_name: str = project) -> None:
    """Autodoc passes over a name that it cannot find."""
    module = import_module(module_name)
    for name in module.__all__:
        if ismodule(getattr(module, name)):
            warn_of_missing_names(_, env, f"{module_name}.{name}")
        elif f"{module_name}.{name}" not in env.get_domain("py").objects:
            getLogger(__name__).warning(f"{module_name}.{name} is not in the reference")


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", warn_of_missing_names)
