"""The plain definitions of the formats, as `docs/formats.md` gives them."""

import doctest
import pathlib
import re
import types

_PAGE = (pathlib.Path(__file__).parents[1] / "docs" / "formats.md").read_text()
_names = {}
for _example in doctest.DocTestParser().get_examples(re.sub(r"(?m)^```.*$", "", _PAGE)):
    if re.match(r"def |import (math|collections)|from fractions|ORDER, ", _example.source):
        exec(_example.source, _names)
plain = types.SimpleNamespace(**_names)
