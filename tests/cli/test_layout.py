import xml.etree.ElementTree as ET


def test_answers_an_expression(kiln):
    answer = kiln("layout", "local_tile((12,10):(10,1), [4,5], (2,1))").stdout
    assert answer == "(4,5):(10,1) + 85\n"


def test_answers_every_line_even_after_a_bad_one(kiln):
    lines = ["size((3,5):(1,3))", "size(", "", "(" * 100_000, "coalesce((3,5):(1,3))"]
    answers = kiln("layout", "-", stdin="\n".join(lines), status=2).stdout.splitlines()
    assert [answer.split(" ")[0] for answer in answers] == ["15", *["error:"] * 3, "15:1"]


def test_draws_well_formed_svg(kiln):
    kiln("layout", "composition(swizzle(1,0,1), (2,2):(2,1))", "--svg", "out.svg")
    texts = [node.text for node in ET.parse(kiln.folder / "out.svg").iter() if node.text]
    labels = [text for text in texts if text.strip()]
    title, columns, top, bottom = labels[0], labels[1:3], labels[3:6], labels[6:]
    assert title.startswith("Sw<1,0,1>")
    assert (columns, top, bottom) == (["0", "1"], ["0", "0", "1"], ["1", "3", "2"])


def test_draws_an_atom(library):
    library("layout", "mma.m16n8k16.bf16.c", "--svg", "c.svg")
    assert "T31" in (library.folder / "c.svg").read_text()
    # In the ISA, lane 6 has rows 1 and 9 of columns 4 and 5.
    places = [library("layout", f"eval(mma.m16n8k16.bf16.c, (6,{v}))").stdout for v in range(4)]
    assert [divmod(int(place), 16) for place in places] == [(4, 1), (5, 1), (4, 9), (5, 9)]
    library.refuses("layout", "mma.m16n8k17.f16.a", cause="no MMA atom 'mma.m16n8k17.f16'")


def test_lists_atoms_that_it_knows_by_both_names(library):
    names = dict(line.split() for line in library("layout", "--atoms").stdout.splitlines())
    assert names["ldmatrix.x4.trans"] == "SM75_U16x8_LDSM_T"
    assert names["mma.m16n8k16.f16.acc16"] == "SM80_16x8x16_F16F16F16F16_TN"
    ends = {
        own: ".a" if "mma" in own or "fma" in own or ".m128" in own else ".u8.dst" for own in names
    }
    ours = library("layout", "-", stdin="\n".join(own + ends[own] for own in names)).stdout
    theirs = library("layout", "-", stdin="\n".join(names[own] + ends[own] for own in names)).stdout
    assert ours == theirs
    assert "(128,(64,16)):(0,(1,64))" in ours


def test_a_failed_drawing_leaves_the_old_file(kiln):
    (kiln.folder / "out.svg").write_text("old")
    kiln.refuses("layout", "(4096,4096):(1,4096)", "--svg", "out.svg", cause="limit")
    assert [path.read_text() for path in kiln.folder.iterdir()] == ["old"]


def test_writes_through_a_link_and_keeps_permissions(kiln):
    real = kiln.folder / "real.svg"
    real.write_text("old")
    real.chmod(0o600)
    (kiln.folder / "link.svg").symlink_to(real)
    kiln("layout", "4:1", "--svg", "link.svg")
    assert real.read_text().startswith("<svg")
    assert real.stat().st_mode & 0o777 == 0o600


def test_refuses_bad_usage(kiln):
    kiln.refuses("frobnicate", cause="unknown command 'frobnicate'")
    kiln.refuses("layout", cause="one expression")
    kiln.refuses("layout", "4:1", "--png", cause="unknown option --png")
    kiln.refuses("layout", "4:1", "--svg", cause="--svg needs a value")
    kiln.refuses("layout", "4:1", "--svg", "missing/out.svg", cause="No such file")
    kiln.refuses("layout", "4:1", "--svg", ".", cause="Is a directory")
    assert "layout" in kiln("--help").stdout
