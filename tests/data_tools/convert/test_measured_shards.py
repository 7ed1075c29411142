"""Shards keep every band and bit, and their index records the pixel format."""

import base64
import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow
import pytest
import tifffile
from pyarrow import parquet

import outrigger
from outrigger.data.dataset import Dataset
from outrigger_data.images import measurements
from outrigger_data.images.measurements import Measurement
from outrigger_data.shards.index import read_index
from support.shard_samples import encoded, noise, put, seen, stock_samples


def scene(seed, bands=13, dtype="u2", size=(24, 20)):
    low = 100 if dtype[0] == "u" else -3000
    return np.random.default_rng(seed).uniform(low, 4000, (*size, bands)).astype(dtype)


def tiff(values, **options):
    layout = {"photometric": "minisblack", "planarconfig": "contig"} if values.shape[2] > 1 else {}
    tifffile.imwrite(file := io.BytesIO(), values.squeeze(), **layout | options)
    return file.getvalue()


@pytest.fixture
def shard(tmp_path):
    def write(files, out="out", **options):
        for name, data in files.items():
            put(tmp_path / "in" / name, data if isinstance(data, bytes) else tiff(data))
        return outrigger.shard(tmp_path / "in", tmp_path / out, progress=False, **options)

    return write


def stored(shards):
    """As other programs read them: with webdataset and tifffile."""
    samples = stock_samples(shards.path)
    return {s["source"]: tifffile.imread(io.BytesIO(s["tif"])) for s in samples if "tif" in s}


def inspected(capsys, *arguments):
    capsys.readouterr()
    assert outrigger.main(["inspect", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("dtype", "bands"), [("u2", 13), ("i2", 1), ("f4", 2), ("f8", 300)])
def test_stored_values_equal_the_sources(shard, capsys, dtype, bands):
    files = {f"{n}.tif": scene(n, bands, dtype) for n in range(3)}
    files["0.tif"][0, :3, 0] = (np.nan, -0.0, 1e-40) if dtype[0] == "f" else (0, 32767, 1)
    written = stored(shards := shard(files))
    for name, values in files.items():
        assert written[name].dtype == dtype and written[name].tobytes() == values.tobytes()
    report = inspected(capsys, shards.path, "--verify")
    assert (report["channels"], report["dtype"]) == (bands, np.dtype(dtype).name)
    assert report["scaling"] == shards.scaling and len(shards.scaling["range"]) == bands
    assert json.loads((shards.path / "index.json").read_text())["version"] == 3


def test_a_zip_a_list_and_a_tsv_keep_the_values_too(shard, tmp_path):
    shard({"a.tif": (values := scene(0))})
    put(tmp_path / "list.txt", b"in/a.tif")
    put(tmp_path / "rows.tsv", b"a.tif\t" + base64.b64encode(tiff(values)))
    shutil.make_archive(tmp_path / "all", "zip", tmp_path / "in")
    for name, kind in (("all.zip", "folder"), ("list.txt", "folder"), ("rows.tsv", "tsv")):
        shards = outrigger.shard(tmp_path / name, tmp_path / name[:3], kind=kind, bands=(9, 2))
        assert np.array_equal(stored(shards)["a.tif"], values[..., [8, 1]])


def test_parquet_rows_and_ready_made_pairs_keep_the_values_too(shard, tmp_path):
    files = {"a_anchor0.tif": scene(0), "a_Nanchor0.tif": scene(1)}
    pairs = shard(files | {"VOC_ImgList.txt": ",".join(files).encode()}, kind="pairs")
    (sample,) = stock_samples(pairs.path)
    assert np.array_equal(tifffile.imread(io.BytesIO(sample["nonanchor.tif"])), scene(1))
    parquet.write_table(pyarrow.table({"image": [tiff(scene(2))]}), tmp_path / "a.parquet")
    rows = outrigger.shard(tmp_path / "a.parquet", tmp_path / "rows", kind="parquet")
    assert np.array_equal(*stored(rows).values(), scene(2))


def test_photos_keep_their_index_version_and_say_that_they_are_photos(shard):
    shards = shard({"a.png": encoded(noise(0))})
    index = json.loads((shards.path / "index.json").read_text())
    assert (index["version"], index["pixels"], shards.scaling) == (1, None, None)
    assert Dataset([shards]).sets[0].is_8_bit


def test_nodata_takes_effect_on_8_bit_images(shard):
    pixels = noise(0).clip(0, 250)
    pixels[:3], pixels[5, 5] = 255, (255, 9, 9)
    expected = np.where(np.arange(8)[:, None, None] < 3, 0, pixels)
    tagged = tiff(pixels, photometric="rgb", extratags=[(42113, "s", 0, "255")])
    assert np.array_equal(seen(shard({"a.tif": tagged}).path)["a.tif"], expected)
    given = shard({"a.png": encoded(pixels)}, "given", nodata=255)
    assert np.array_equal(seen(given.path)["a.png"], expected)
    assert read_index(given.path).pixels.is_photos


def test_a_near_infrared_band_tagged_as_alpha_is_kept_even_where_it_is_blank(shard):
    files = {f"{n}.tif": (scene(n, 4) // 16).astype("u1") for n in range(3)}
    files["2.tif"][..., 3] = 0
    shards = shard({name: tiff(one, photometric="rgb") for name, one in files.items()})
    assert all(np.array_equal(stored(shards)[name], one) for name, one in files.items())
    assert read_index(shards.path).pixels.rgb == (1, 2, 3)


def test_what_a_16_bit_alpha_band_hides_is_nodata(shard):
    values = scene(0, 4)
    values[..., 3], values[:5, :, 3] = 65535, 0
    shards = shard({"a.tif": tiff(values, photometric="rgb")})
    assert np.array_equal(stored(shards)["a.tif"][5:], values[5:, :, :3])
    assert not seen(shards.path)["a.tif"][:5].any()


def test_other_bands_are_skipped_and_many_such_stop_the_command(shard):
    files = {f"{n}.tif": scene(n) for n in range(6)}
    shards = shard(files | {"12.tif": scene(0, 12), "preview.png": encoded(noise(0))})
    assert shards.skipped == {"other bands": 2} and shards.samples == 6
    with pytest.raises(outrigger.UserError, match="bands, and the other images have 13"):
        shard({f"b{n}.tif": scene(n, 4) for n in range(4)}, "more")
    assert shard({}, "named", bands=(13,)).skipped == {"other bands": 6}


def test_bands_have_a_limit(shard):
    with pytest.raises(outrigger.UserError, match=r"4,097 bands.* limit .*4,096"):
        shard({"a.tif": scene(0, 4097, size=(2, 2))})
    assert len(shard({"a.tif": scene(0, 4096, size=(2, 2))}).scaling["bands"]) == 4096


def test_a_wrong_flag_stops_before_any_image_is_stored(shard, monkeypatch):
    monkeypatch.delattr(measurements, "encode")
    files = {f"{n}.tif": scene(n, 2, "f4") * 100**n for n in range(4)}
    for options, message in (({}, "scale='image'"), ({"rgb": (1, 2, 3)}, "rgb.* names band 3")):
        with pytest.raises(outrigger.UserError, match=message):
            shard(files, **options)


def test_both_sets_and_range_from_get_one_format(shard, tmp_path):
    files = {f"{n}.tif": scene(n) for n in range(6)}
    first = shard(files, rgb=(4, 3, 2), val_share=0.4, val_out=tmp_path / "val")
    format = read_index(first.path).pixels
    assert read_index(first.val.path).pixels == format
    about = {"pixels": format.to_dict()}
    np.savez(tmp_path / "features.npz", about=json.dumps(about))
    put(
        tmp_path / "run/checkpoints/step-2/checkpoint.json", json.dumps({"encoder": about}).encode()
    )
    put(tmp_path / "export/config.json", json.dumps({"outrigger": {"encoder": about}}).encode())
    files["0.tif"] *= 9
    for name in ("val", "features.npz", "run", "run/checkpoints/step-2", "export"):
        taken = read_index(shard(files, "again", range_from=tmp_path / name, overwrite=True).path)
        assert (taken.pixels.range, taken.pixels.rgb) == (format.range, (4, 3, 2))
    some = shard({}, "some", range_from=first.path, bands=(9, 1))
    assert some.scaling["range"] == [list(format.range[8]), list(format.range[0])]
    older = {"bands": [4, 3, 2], "range": [[0, 9], [1, 9], [2, 9]], "nodata": 7}
    put(tmp_path / "older/index.json", json.dumps({"scaling": older}).encode())
    assert shard({}, "newer", range_from=tmp_path / "older").scaling == older
    with pytest.raises(outrigger.UserError, match="is for images of 13 bands, and these have 1"):
        shard({name: scene(0, 1) for name in files}, "grey", range_from=first.path)
    put(tmp_path / "features.npz", b"PK\3\4 cut short")
    with pytest.raises(outrigger.UserError, match=r"features\.npz is damaged"):
        shard({}, "damaged", range_from=tmp_path / "features.npz")


def test_resizing_averages_values_and_keeps_nodata_out_of_them(shard):
    values = np.full((8, 12, 2), 1000, "i2")
    values[::2], values[:, :3] = 2000, -9999
    small = stored(shard({"a.tif": values}, resize=4))["a.tif"]
    assert (
        small.shape == (4, 6, 2) and (small[:, 0] == -9999).all() and (small[:, 1:] == 1500).all()
    )


def test_a_shards_own_tiff_keeps_its_bytes_or_at_least_its_facts(shard):
    image = Measurement(scene(0, 2), 7.0, False, True, "image", ((0.0, 5e3), (9.0, 6e3)))
    (sample,) = stock_samples(shard({"a.tif": (data := measurements.encode(image))}).path)
    assert sample["tif"] == data
    for n, options in enumerate(({"resize": 9}, {"tile": 16}, {})):
        sample = stock_samples(shard({}, str(n), bands=(2,), **options).path)[0]
        facts = vars(measurements.decode(sample["tif"])) | {"values": None}
        assert facts == vars(image) | {"values": None, "volume_range": ((9, 6e3),)}


def test_tiles_keep_their_values_and_are_scaled_as_their_scene(shard, monkeypatch):
    monkeypatch.setattr("outrigger_data.convert.tiling.LARGEST_PIECE", 1)
    values = scene(0, size=(32, 48))
    values[:16, :16], values[16:, :16] = 0, values[16:, :16] // 4
    shards = shard({"a.tif": tiff(values, tile=(16, 16))}, tile=16, scale="image")
    tiles, levels = stored(shards), seen(shards.path)
    assert len(tiles) == 5 and np.array_equal(tiles["a.tif#xywh=32,0,16,16"], values[:16, 32:])
    assert levels["a.tif#xywh=0,16,16,16"].mean() < levels["a.tif#xywh=16,16,16,16"].mean() / 3


def test_a_measured_image_among_photos_is_cut_into_an_exact_pair(shard):
    inside = noise(0, (20, 24))[..., 0] > 99
    files = {f"masks/{n}.png": encoded(inside.astype("u1")) for n in range(3)}
    files |= {f"images/{n}.png": encoded(noise(n, (20, 24))) for n in (1, 2)}
    shards = shard(files | {"images/0.tif": (values := scene(0, 3))}, kind="masks")
    (sample,) = (one for one in stock_samples(shards.path) if "anchor.tif" in one)
    for side, kept in (("anchor", inside), ("nonanchor", ~inside)):
        floats = measurements.decode(sample[f"{side}.tif"]).floats()
        assert np.array_equal(floats, np.where(kept[..., None], values, np.nan), equal_nan=True)
    assert read_index(shards.path).pixels.is_photos


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(("extension", "write"), [("tif", tiff), ("npy", npy)])
def test_index_records_the_format_of_another_tools_tars(tmp_path, capsys, extension, write):
    members = {f"{n}.{extension}": write(scene(n, 4)) for n in range(4)}
    write_tar(tars := tmp_path / "tars/0.tar", members | {"0.emb.npy": npy(np.ones(9))})
    report, before = inspected(capsys, tars), Dataset([tars]).fingerprint()
    assert (report["channels"], report["dtype"], report["scaling"]) == (4, "uint16", None)
    assert outrigger.main(["index", tars, "--bands", 4, 1, 3, 2, "--range", 0, 5100]) == 0
    assert outrigger.main(["index", tars.parent]) == 0  # which keeps the earlier flags
    for source in (tars, tars.parent):
        data = Dataset([source])
        (levels,) = data.read_as(data.sets[0].pixels).read(0).images
        assert np.allclose(levels, scene(0, 4)[..., [3, 0, 2, 1]] / 20, atol=1e-3)
        assert data.fingerprint() == before
    assert inspected(capsys, tars, "--verify")["scaling"]["bands"] == [4, 1, 3, 2]
    write_tar(tars, {"0.png": encoded(noise(0))})
    assert Dataset([tars.parent]).sets[0].pixels is None
    assert outrigger.main(["index", tars, "--nodata", 255]) == 1
    assert "holds 8-bit photos; give --scale and --nodata to" in capsys.readouterr().err


def test_verify_names_an_image_with_other_bands(tmp_path, capsys):
    write_tar(tmp_path / "0.tar", {f"{n}.tif": tiff(scene(n, 5 if n else 4)) for n in range(3)})
    assert outrigger.main(["index", tmp_path]) == 0
    assert outrigger.main(["inspect", tmp_path, "--verify"]) == 1
    assert "it has 4 bands, and the index says 5" in capsys.readouterr().err
