import json
import re
from xml.etree import ElementTree

import numpy as np

X = np.arange(300, dtype=np.float32)


def test_each_configuration_is_checked(own):
    result = own("tune", "tiled_copy", "f32[300]", "--device", "sim")
    assert result.stdout.startswith("3 right, 1 skipped, 0 wrong\nno winner")
    assert re.search(r"tile=4096: skipped: .*kernels.cpp:\d+: the tile is too long", result.stderr)

    result = own("tune", "tiled_copy", "f32[300]", "ragged=false", "--device", "sim", status=1)
    assert "tile=256: wrong: uninitialized: the kernel never writes output 0[256]" in result.stderr
    own("tune", "tiled_copy", "f32[300]", "--against", "affine", status=2)


def test_a_stored_winner_reaches_calls_and_bundles(own, library, monkeypatch):
    line = "1\ttiled_copy\tsm_90a\tcard\tf32+0,512:1 1\ttile=256\t1e-06\tend\n"
    (own.folder / "winners.tsv").write_text(line)
    monkeypatch.setenv("KILN_TUNING_FILE", "winners.tsv")

    def blocks(command, length, *words):
        text = command("profile", "tiled_copy", f"f32[{length}]", "--device", "sim", *words).stdout
        return int(re.search(r"(\d+) blocks of", text)[1])

    assert [blocks(own, 300), blocks(own, 600), blocks(own, 300, "--config", "tile=64")] == [
        2,
        6,
        5,
    ]
    own("compile", "tiled_copy", "f32[8]", "--target", "sm_90a", "--emit", "bundle", "-o", "k.kiln")
    monkeypatch.delenv("KILN_TUNING_FILE")
    assert [blocks(library, length, "--load", "k.kiln") for length in (300, 600)] == [2, 6]
    assert np.array_equal(library.run("tiled_copy", X, "--load", "k.kiln", "--target", "sm_90a"), X)


def test_version_1_wrote_numbers_for_what_a_call_left_out(library, monkeypatch):
    def record(version, kernel, arguments, configuration):
        return f"{version}\t{kernel}\tsm_90a\tcard\t{arguments}\t{configuration}\t1e-06\tend\n"

    def code(*words):
        return library("compile", *words, "--target", "sm_90a").stdout

    q = "bf16+0,1:0,1:0,64:64,64:1 "
    x = "bf16+0,2:256,4:64,4:16,16:1 "
    (library.folder / "winners.tsv").write_text(
        record(1, "attention", q * 3 + "0 0 0 0 0 - - - - 0", "groups=3")
        + record(2, "attention", q * 3 + "0 0 0 - - - - - - 0", "groups=4")
        + record(1, "conv", x * 2 + "- 1 1 1 -1 -1 1 0 -1 1 -1 -1", "blocking=1")
    )
    attention = ["attention", *["bf16[1,1,64,64]"] * 3]
    conv = ["conv", *["bf16[2,4,4,16]"] * 2, "channels_last=true", "padding=1", "padding_h=0"]
    calls = [(attention, "groups=3"), ([*attention, "scale=0"], "groups=4"), (conv, "blocking=1")]
    for words, configuration in calls:
        monkeypatch.delenv("KILN_TUNING_FILE", raising=False)
        untuned, wanted = code(*words), code(*words, "--config", configuration)
        monkeypatch.setenv("KILN_TUNING_FILE", "winners.tsv")
        assert code(*words) == wanted != untuned


def test_a_stored_schedule_is_followed_only_where_it_fits(library, monkeypatch):
    words = ["compile", "attention_plain", *["bf16[1,1,128,128]"] * 3, "--target", "sm_90a"]
    untuned = library(*words).stdout
    wanted = library(*words, "--config", "schedule_turns=0").stdout
    monkeypatch.setenv("KILN_TUNING_FILE", "winners.tsv")
    call = "1\tattention_plain\tsm_90a\tcard\t" + "bf16+0,1:0,1:0,128:128,128:1 " * 3 + "0"
    for more, expected in [("", wanted), (" schedule_lag3=1", untuned)]:
        (library.folder / "winners.tsv").write_text(f"{call}\tschedule_turns=0{more}\t1e-06\tend\n")
        assert library(*words).stdout == expected
    assert wanted != untuned


def test_the_plain_attention_overlaps_its_products_at_each_head_size(library):
    for size in (64, 128, 256):
        inputs = [f"bf16[1,16,16384,{size}]"] * 3
        text = library("compile", "attention_plain", *inputs, "--target", "sm_90a", "--explain")
        # At size 64 the exponentials set the pace, and turns would only make them wait.
        assert f"overlap=1 {'turns=1 ' * (size > 64)}lag2=1" in text.stdout


def test_each_branch_of_a_bundle_has_its_own_untuned_value(library):
    (library.folder / "sized.cpp").write_text("""
        #include <kiln/kiln.h>
        using namespace kiln;
        const Kernel sized = define("sized", [](Tensor x) {
          const int64_t tile = tunable("tile", {64, 256}, choose(x.dim(0) < 100) ? 64 : 256);
          const Tensor y = output({1}, f32);
          launch({}, [&] { store(y[0], cast(tile, f32)); });
        }, {"x"});""")
    words = ["sized", "f32[8]", "--load", "sized.cpp", "--target", "sm_90a"]
    library("compile", *words, "--emit", "bundle", "-o", "k.kiln")
    tiles = [library.run("sized", x, "--load", "k.kiln", "--target", "sm_90a") for x in (X[:8], X)]
    assert [tile[0] for tile in tiles] == [64, 256]


def test_a_bad_configuration_is_named(own):
    words = ["compile", "tiled_copy", "f32[8]", "--config"]
    own.refuses(*words, "tile=7", cause="its candidates are 64 256 4096")
    own.refuses(*words, "size=7", cause="no tunable 'size'")
    own.refuses(*words, "tile", cause="--config takes NAME=N")


def test_a_profile_gives_declared_work_and_resources(library):
    text = library("profile", "add", "f32[1000]", "f32[1000]").stdout
    assert "traffic    12000 bytes" in text
    assert re.search(r" [1-9]\d+ registers, 0 bytes spilled", text)
    assert re.search(r"occupancy \d+%: \d+ blocks an SM, limited by", text)


def test_the_simulator_counts_traffic_by_line(own):
    text = own("profile", "affine", "f32[256]", "--device", "sim").stdout
    assert re.search(r"kernels.cpp:\d+", text)


def test_timers_show_each_roles_waits_and_are_otherwise_absent(library):
    words = [
        "matmul",
        "bf16[128,512]",
        "bf16[512,128]",
        "--target",
        "sm_90a",
        "--config",
        "tiling=0",
    ]
    library("profile", *words, "--trace", "t.json", "--svg", "t.svg")
    events = json.loads((library.folder / "t.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X"]
    # Each of two consumers takes eight steps of 64, round a ring of stages.
    assert sum(name.startswith("wait for full[") for name in names) == 2 * 8
    assert {"wait for full[1]", "wait for empty[1]", "work"} <= set(names)
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in events if event["ph"] == "X")
    assert "producer" in "".join(ElementTree.parse(library.folder / "t.svg").getroot().itertext())
    assert "%clock" not in library("compile", *words).stdout
