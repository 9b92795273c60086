"""Renders the HTML templates of this package, as pages with no scripts or external resources."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_page(template_name: str, **variables: Any) -> bytes:
    """Return the page in UTF-8. Every variable is escaped."""
    templates = Environment(
        loader=PackageLoader("leeway.reporting", ""), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["data_uri"] = lambda svg: (
        "data:image/svg+xml;base64," + b64encode(svg).decode()
    )
    return templates.get_template(template_name).render(variables).encode()
