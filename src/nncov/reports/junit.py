"""Writes gates and values as JUnit XML, which CI systems show as test results."""

from collections.abc import Mapping, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from nncov.errors import escape_control_characters
from nncov.reports.summary import Summary
from nncov.reports.terminal import as_text
from nncov.reports.text import describe_gate
from nncov.runs.gates import Gate

# Each attribute of the test suite, and the tag that it counts.
_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(summary: Summary, values: Mapping[str, float | None], gates: Sequence[Gate]) -> str:
    """Write a test for each gate, and a test that never fails for each value without a gate."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=escape_control_characters(f"nncov: {summary.title}"))
    properties = SubElement(suite, "properties")
    for name, value in values.items():
        text = "" if value is None else repr(value)
        SubElement(properties, "property", name=escape_control_characters(name), value=text)
    for gate in gates:
        _add_gate_case(suite, gate)
    gated_names = {gate.name for gate in gates}
    for name, value in values.items():
        if name not in gated_names:
            _add_value_case(suite, name, value)
    SubElement(suite, "system-out").text = as_text(summary)
    SubElement(suite, "system-err").text = "\n".join(map(escape_control_characters, summary.warnings))
    for attribute, tag in _COUNTED_TAGS.items():
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_gate_case(suite: Element, gate: Gate) -> None:
    case = SubElement(suite, "testcase", classname=f"nncov.{gate.rule}", name=escape_control_characters(gate.name))
    message = escape_control_characters(describe_gate(gate))
    if gate.passed:
        SubElement(case, "system-out").text = message
    else:
        SubElement(case, "failure", message=message, type=gate.rule).text = message


def _add_value_case(suite: Element, name: str, value: float | None) -> None:
    case = SubElement(suite, "testcase", classname="nncov.value", name=escape_control_characters(name))
    if value is None:
        SubElement(case, "skipped", message="undefined")
    else:
        SubElement(case, "system-out").text = f"{value!r} (no gate)"
