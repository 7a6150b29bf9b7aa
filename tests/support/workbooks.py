"""Writes small .xlsx files by hand, so that the tests need no library for it."""

import zipfile
from xml.sax.saxutils import escape

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def write_workbook(path, sheets, shared_strings=()):
    """Writes each sheet from a list of rows, or from the XML of its rows."""
    entries = "".join(f'<sheet name="{name}" sheetId="{n + 1}" r:id="r{n}"/>' for n, name in enumerate(sheets))
    links = "".join(
        f'<Relationship Id="r{n}" Type="{RELATIONS}/worksheet" Target="worksheets/sheet{n}.xml"/>'
        for n in range(len(sheets))
    )
    root = f'<Relationship Id="r" Type="{RELATIONS}/officeDocument" Target="xl/workbook.xml"/>'
    strings = "".join(f"<si><t>{text}</t></si>" for text in shared_strings)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        archive.writestr(
            "xl/workbook.xml", f'<workbook {MAIN} xmlns:r="{RELATIONS}"><sheets>{entries}</sheets></workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        archive.writestr("xl/sharedStrings.xml", f"<sst {MAIN}>{strings}</sst>")
        for n, rows in enumerate(sheets.values()):
            xml = rows if isinstance(rows, str) else "".join(_row(line, row) for line, row in enumerate(rows, 1))
            archive.writestr(
                f"xl/worksheets/sheet{n}.xml", f"<worksheet {MAIN}><sheetData>{xml}</sheetData></worksheet>"
            )
    return path


def _row(line, values):
    cells = []
    for letter, value in zip("ABCDEFGH", values, strict=False):
        if isinstance(value, str):
            cells.append(f'<c r="{letter}{line}" t="inlineStr"><is><t>{escape(value)}</t></is></c>')
        elif value is not None:
            cells.append(f'<c r="{letter}{line}"><v>{value!r}</v></c>')
    return f'<row r="{line}">{"".join(cells)}</row>'
