"""This package reads inputs and labels, and gives them to the rest of nncov in batches.

`suite.open_suite` is the way in. It makes a `Source` of each file, folder or Python object, and a `Suite` reads
its sources as one stream of `Batch` objects.

To add a data format, write one file in `formats/` and list it in `formats/registry.py`.

`mutators/` holds the changes that can be made to images, texts and rows of a table.
"""
