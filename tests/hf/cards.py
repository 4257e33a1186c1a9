"""Reading a model card as its reader does."""

import re


def run_example(card, folder=None):
    """Run its Python, with the folder in place of the placeholder. Returns the names that it defined."""
    [source] = re.findall(r"^```python\n(.*?)^```$", card, re.DOTALL | re.MULTILINE)
    names = {}
    exec(source.replace("path/to/this/folder", str(folder)), names)
    return names
