import pytest


def test_emits_each_form(library):
    words = ["compile", "softmax", "bf16[64,1000]", "--target", "sm_80"]
    assert ".target sm_80" in library(*words).stdout
    assert "kiln." in library(*words, "--emit", "ir").stdout
    library(*words, "--emit", "cubin", "-o", "softmax.cubin")
    assert (library.folder / "softmax.cubin").read_bytes().startswith(b"\x7fELF")


def test_one_cubin_has_the_entries_of_all_launches(library):
    words = ["compile", "linear", "f16[9,40000]", "f16[72,40000]", "--target", "sm_90a"]
    library(*words, "--emit", "cubin", "-o", "split.cubin")
    cubin = (library.folder / "split.cubin").read_bytes()
    assert cubin.count(b"\x7fELF") == 1
    assert b".text.kiln_linear\0" in cubin
    assert b".text.kiln_linear_1\0" in cubin


def test_reports_resources(library):
    report = library("compile", "add", "f32[99]", "f32[99]", "--resources").stderr
    assert " registers, 0 bytes spilled" in report


def test_a_large_spill_takes_few_tries_to_end(library, monkeypatch):
    monkeypatch.setenv("KILN_DUMP", "dump")
    report = library("compile", "cross_entropy", "bf16[8192,64]", "i64[8192]").stderr
    assert "warning" not in report
    assert 2 <= len(list(library.folder.glob("dump/*/*.ptx"))) <= 3


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("b16[4]", "unknown dtype 'b16'"),
        ("f32[4,]", "not an extent"),
        ("f32[-4]", "'-4' is not an extent"),
        ("f32[4]T", "two or more axes"),
        ("f32[99999999999,99999999999]", "2^48"),
    ],
)
def test_refuses_a_bad_description(library, description, cause):
    library.refuses("compile", "softmax", description, cause=cause)


def test_refuses_inputs_that_the_kernel_would(library):
    library.refuses("compile", "matmul", "bf16[64,32]", "bf16[48,64]", cause="bf16[48,64]")
