"""What editors and `help` show of the library."""

import inspect
import pydoc

import pytest

import kiln


@pytest.mark.parametrize("name", kiln.library)
def test_the_stub_declares_the_kernel_as_it_is(name):
    kernel = kiln.library[name]
    declared = inspect.signature(kernel).parameters
    in_order = sorted(kernel.parameters, key=lambda parameter: parameter.has_default)
    names = [parameter.name for parameter in in_order]
    assert list(declared) == names + ["out"] * ("out" not in names)
    for parameter in in_order:
        is_named = declared[parameter.name].kind == inspect.Parameter.KEYWORD_ONLY
        assert is_named == parameter.has_default
    assert len(kernel.__doc__.partition("\n\n")[2]) > 10


def test_help_shows_the_signature_and_the_meaning():
    text = pydoc.render_doc(kiln.library.softmax)
    assert "softmax(x, *, axis=-1, out=None)" in text
    assert "all -inf gives NaN" in text
