import pytest

from outrigger.cli.main import main
from outrigger_data.shards.index import read_index
from support.shard_samples import contents, encoded, noise, put, stock_samples

ROWS = [(f"voc/x {n}_anchor0.jpg", f"voc/x {n}_Nanchor0.jpg") for n in range(4)]


def listing(row="{},{}\n"):
    return "".join(row.format(*pair) for pair in ROWS)


def shard(source, out, *flags):
    return main(["shard", "pairs", str(source), str(out), *flags])


@pytest.fixture
def source(tmp_path):
    paths = [path for pair in ROWS for path in pair] + ["ade/a.jpg", "ade/n.jpg"]
    for seed, path in enumerate(paths):
        put(tmp_path / "in" / path, encoded(noise(seed), "JPEG"))
    put(tmp_path / "in/VOC_ImgList.txt", listing().encode())
    return tmp_path / "in"


def test_pairs_keep_their_bytes_and_their_sides(source, tmp_path):
    assert shard(source, tmp_path / "out") == 0
    stored = {(s["anchor.jpg"], s["nonanchor.jpg"]) for s in stock_samples(tmp_path / "out")}
    assert stored == {tuple((source / path).read_bytes() for path in pair) for pair in ROWS}
    assert read_index(tmp_path / "out").kind == "pairs"


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "\ufeff" + listing("{},{}\r\n")),
        ("txt", listing("\n {} , {}\t\n\n")),
        ("txt", listing("./{},./{}\n").replace("/", "\\")),
        ("txt", listing("{1},{0}\n")),
        ("csv", "anchor,nanchor\n" + listing() + ",\n"),
        ("csv", ",0,1\n" + listing('7,"{}","{}"\n')),
        ("CSV", "sep=;\n" + listing("{};{}\n")),
    ],
    ids=["Windows", "spaces", "backslashes", "swapped", "header", "pandas", "semicolons"],
)
def test_a_list_gives_the_same_shards_however_it_was_saved(source, tmp_path, suffix, text):
    shard(source, tmp_path / "clean")
    (source / "VOC_ImgList.txt").unlink()
    put(source / f"VOC_ImgList.{suffix}", text.encode())
    assert shard(source, tmp_path / "out", "--strict") == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_dataset_chooses_among_the_lists(source, tmp_path, capsys):
    put(source / "ADE_ImgList.txt", b"ade/a.jpg,ade/n.jpg")
    shard(source, tmp_path / "all")
    shard(source, tmp_path / "ade", "--dataset", "ade")
    assert [read_index(tmp_path / name).samples for name in ("all", "ade")] == [5, 1]
    assert shard(source, tmp_path / "out", "--dataset", "voc", "city") == 1
    assert "no Cityscapes_ImgList.txt" in capsys.readouterr().err


def test_bad_rows_and_files_are_named(source, tmp_path, capsys):
    put(source / "VOC_ImgList.txt", f"{listing()}\nade/a.jpg\n{','.join(ROWS[0])}".encode())
    (source / ROWS[1][1]).unlink()
    put(source / ROWS[2][1], encoded(noise(0, (5, 5)), "JPEG"))
    assert shard(source, tmp_path / "out") == 0
    assert {s["source"] for s in stock_samples(tmp_path / "out")} == {ROWS[0][0], ROWS[3][0]}
    errors = capsys.readouterr().err
    assert "line 6: bad row" in errors and "line 7: repeated row" in errors
    assert f"{ROWS[1][1]}: missing image" in errors and f"{ROWS[2][0]}: size mismatch" in errors


@pytest.mark.parametrize(
    ("data", "message"),
    [(listing().encode("utf-16"), "save it as UTF-8"), (b"anchor,nanchor\n", "lists no pair")],
)
def test_an_unusable_list_is_an_error(source, tmp_path, capsys, data, message):
    put(source / "VOC_ImgList.txt", data)
    assert shard(source, tmp_path / "out") == 1
    assert message in capsys.readouterr().err


def test_a_txt_and_a_csv_list_must_agree(source, tmp_path, capsys):
    put(source / "VOC_ImgList.csv", ("anchor,nanchor\n" + listing()).encode())
    assert shard(source, tmp_path / "out", "--strict") == 0
    put(source / "VOC_ImgList.csv", (listing() + "x_anchor0.jpg,x_Nanchor0.jpg").encode())
    assert shard(source, tmp_path / "other") == 1
    assert "list different pairs" in capsys.readouterr().err
