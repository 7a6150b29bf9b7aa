"""This extension of the manual's build shows the Example section of each docstring as code."""

import re
import textwrap

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if func.docstring is not None and (example := re.search(r"^Example:\n(.*)", func.docstring.value, re.M | re.S)):
            code = textwrap.dedent(example[1])
            func.docstring.value = f"{func.docstring.value[: example.start()]}```python\n{code}\n```"
