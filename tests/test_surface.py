"""What `help()`, `--help`, a repr and a hint show."""

import inspect

import pytest

import specstop


def test_a_signature_spells_out_the_shared_options():
    parameters = inspect.signature(specstop.scan).parameters
    assert parameters["min_tail"].default == 10 and "options" not in parameters
    assert "kv_heads: " in specstop.scan.__doc__


def test_the_options_of_scan_come_in_groups(command):
    groups = command("scan", "--help").stdout.split("\n\n")
    assert any(g.startswith("Validation:") and "--no-validation" in g for g in groups)
    assert max(group.count("\n  --") for group in groups) <= 6


def test_a_hint_names_the_argument_in_python_and_the_flag_in_a_shell(planted, command):
    with pytest.raises(specstop.OptionError, match=r"^min_tail is 1"):
        specstop.scan(planted, min_tail=1)
    assert "--min-tail is 1" in command("scan", planted, "--min-tail", 1, status=2).stderr


def test_a_repr_is_one_short_line(planted):
    result = specstop.scan(planted)
    for shown in (result, result.verdict, result[0]):
        assert len(repr(shown).replace(str(planted), "")) < 80
