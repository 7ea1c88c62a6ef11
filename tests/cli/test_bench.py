"""Times mean nothing on the simulator, but cases, checks and reports are the same there."""

import json


def test_compares_two_kernels(library):
    words = ["matmul", "bf16[70,48]", "bf16[48,40]T", "--against", "matmul_plain"]
    (row,) = json.loads(library("bench", *words, "--json").stdout)
    assert (row["kernel"], row["case"]) == ("matmul", "bf16[70,48] bf16[48,40]T")
    assert row["checked_against"] == ["reference", "matmul_plain"]
    assert row["baseline"] == "matmul_plain"
    assert row["speedup"] == row["baseline_seconds"] / row["seconds"]
    assert row["flops"] == 2 * 70 * 48 * 40


def test_notices_a_different_result(library):
    error = library("bench", "softmax", "f32[5,9]", "--against", "copy", status=1).stderr
    assert "wrong result: element [0,0] of f32[5,9]" in error


def test_a_failing_case_does_not_lose_the_others(library):
    cases = 'softmax f32[3,9]\n# a comment\nso"ft f32[3]\n\nadd f32[9] f32[9]\n'
    rows = json.loads(library("bench", "-", "--json", stdin=cases, status=2).stdout)
    assert [row["kernel"] for row in rows] == ["softmax", 'so"ft', "add"]
    assert [row["seconds"] is None for row in rows] == [False, True, False]
    assert "unknown kernel" in rows[1]["error"]


def test_a_case_that_takes_too_long_is_stopped(library):
    cases = "matmul f32[4096,4096] f32[4096,4096]\n" * 2  # Each would take hours.
    words = ["bench", "-", "--json", "--device", "sim", "--timeout", "1"]
    rows = json.loads(library(*words, stdin=cases, status=1).stdout)
    assert [row.get("error", "")[:7] for row in rows] == ["stopped", "stopped"]


def test_standard_cases_take_settings_and_need_a_gpu(library):
    assert (
        "softmax bf16[262144,1024] axis=1\n"
        in library("bench", "softmax", "axis=1", "--list").stdout
    )
    library.refuses("bench", "softmax", "--device", "sim", cause="need a GPU")
