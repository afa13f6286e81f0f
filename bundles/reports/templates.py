"""Load the Jinja templates of the HTML pages."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


@cache
def load_template(name: str) -> jinja2.Template:
    """Return the template `NAME.html.jinja` of this package, with HTML escaping enabled."""
    import jinja2  # deferred, because the import is slow

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    return environment.get_template(f"{name}.html.jinja")
