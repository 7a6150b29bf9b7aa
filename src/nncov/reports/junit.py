"""JUnit XML: a test for each gate, and one that only reports for each value without a gate."""

from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from nncov.errors import escape_control_characters
from nncov.reports.summary import Summary
from nncov.reports.terminal import as_text
from nncov.reports.text import gate_text
from nncov.runs.gates import Gate


def as_junit(outline: Summary, values: Mapping[str, float | None], gates: Sequence[Gate]) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=escape_control_characters(f"nncov: {outline.title}"))
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in values.items():
        ElementTree.SubElement(
            properties, "property", name=escape_control_characters(name), value="" if value is None else repr(value)
        )
    for gate in gates:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"nncov.{gate.rule}", name=escape_control_characters(gate.name)
        )
        message = escape_control_characters(gate_text(gate))
        detail = {} if gate.passed else {"message": message, "type": gate.rule}
        ElementTree.SubElement(case, "system-out" if gate.passed else "failure", detail).text = message
    for name in (name for name in values if name not in {gate.name for gate in gates}):
        case = ElementTree.SubElement(suite, "testcase", classname="nncov.value", name=escape_control_characters(name))
        if values[name] is None:
            ElementTree.SubElement(case, "skipped", message="undefined")
        else:
            ElementTree.SubElement(case, "system-out").text = f"{values[name]!r} (no gate)"
    ElementTree.SubElement(suite, "system-out").text = as_text(outline)
    ElementTree.SubElement(suite, "system-err").text = "\n".join(map(escape_control_characters, outline.warnings))
    for key, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(key, str(len(list(suite.iter(tag)))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
