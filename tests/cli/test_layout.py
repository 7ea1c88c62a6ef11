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
