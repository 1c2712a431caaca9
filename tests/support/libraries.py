"""For each library that opens files in C: a file that it writes, and a function that reads it.

The functions import their libraries, so a spawned worker does that after it has the mount.
"""

import os

import numpy as np

RATE = 16_000


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype="u1")


def write_video(path, frames=12, side=128):
    import cv2

    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (side, side))
    for frame in noise(frames, side, side, 3):
        writer.write(frame)
    writer.release()


def frames_of(video):
    frames = []
    while True:
        was_read, frame = video.read()
        if not was_read:
            return np.stack(frames)
        frames.append(frame)


def by_video_capture(root):
    import cv2

    reopened = cv2.VideoCapture()
    assert reopened.open(f"{root}/large.avi")
    return [frames_of(cv2.VideoCapture(f"{root}/small.avi")), frames_of(reopened)]


def by_cv2(root):
    import cv2

    storage = cv2.FileStorage(f"{root}/camera.yml", cv2.FILE_STORAGE_READ)
    pages = f"{root}/pages.tiff"
    newer = []
    if hasattr(cv2, "imreadWithMetadata"):  # from 4.12 on
        newer.append(cv2.imreadWithMetadata(pages, cv2.IMREAD_UNCHANGED)[0])
    return [
        *newer,
        storage.getNode("matrix").mat(),
        cv2.imcount(pages) + cv2.haveImageReader(pages),
        cv2.imreadmulti(pages)[1],
        cv2.imreadanimation(f"{root}/moving.webp")[1].frames,
        cv2.readOpticalFlow(f"{root}/motion.flo"),
    ]


def write_cv2(folder):
    import cv2

    write_video(folder / "small.avi", side=16)
    write_video(folder / "large.avi", frames=40)
    storage = cv2.FileStorage(str(folder / "camera.yml"), cv2.FILE_STORAGE_WRITE)
    storage.write("matrix", np.eye(3))
    storage.release()
    cv2.imwritemulti(str(folder / "pages.tiff"), list(noise(3, 8, 8)))
    cv2.imwrite(str(folder / "moving.webp"), noise(8, 8, 3))
    cv2.writeOpticalFlow(str(folder / "motion.flo"), noise(8, 8, 2).astype("f4"))


def write_safetensors(folder):
    from safetensors.numpy import save_file

    save_file({"rows": noise(600, 1000), "few": noise(3)}, folder / "a.safetensors")


def by_safetensors(root):
    import safetensors.torch

    path = f"{root}/a.safetensors"
    with safetensors.safe_open(path, "np") as file:
        assert isinstance(file, safetensors.safe_open)
        return [file.get_slice("rows")[7:9], safetensors.torch.load_file(path)["few"].numpy()]


def write_parquet(folder):
    import pyarrow.parquet

    table = pyarrow.table({name: noise(400_000, seed=ord(name)) for name in "abcd"})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=40_000)


def by_parquet(root):
    import pyarrow.parquet as parquet

    path = f"{root}/a.parquet"
    with parquet.ParquetFile(path, pre_buffer=True) as file:  # which reads on Arrow's threads
        group = file.read_row_group(3)
    mapped = parquet.ParquetFile(source=path, memory_map=True)
    return [
        group["b"].to_numpy(),
        next(mapped.iter_batches(9, columns=["d"]))["d"].to_numpy(),
        parquet.read_metadata(path).num_rows,
        parquet.read_schema(path).names,
    ]


def write_lmdb(folder):
    import lmdb

    for name, subdir in [("rows.lmdb", True), ("rows.mdb", False)]:
        with lmdb.open(str(folder / name), subdir=subdir) as env, env.begin(write=True) as txn:
            for number in range(40):
                txn.put(b"%d" % number, noise(9000, seed=number).tobytes())


def by_lmdb(root):
    import lmdb

    rows = []
    with (
        lmdb.open(f"{root}/rows.lmdb", readonly=True) as in_folder,
        lmdb.Environment(f"{root}/rows.mdb", 1 << 20, False, True) as alone,
    ):
        for env in (in_folder, alone):
            assert isinstance(env, lmdb.Environment)
            with env.begin() as txn:
                rows.append(txn.get(b"7"))
    return rows


def write_audio(folder):
    import soundfile

    sound = noise(20 * RATE, 2).astype("i2") * 99
    for name in ("a.wav", "a.flac", "a.ogg", "a.mp3"):
        soundfile.write(folder / name, sound[: RATE if name[2] in "om" else None], RATE)
    sound.tofile(folder / "a.raw")


def by_soundfile(root):
    import soundfile

    raw_format = {"samplerate": RATE, "channels": 2, "subtype": "PCM_16"}
    info = soundfile.info(f"{root}/a.flac")
    return [
        *(soundfile.read(f"{root}/a.{kind}")[0] for kind in ("wav", "flac", "ogg", "mp3")),
        soundfile.read(f"{root}/a.wav", start=15 * RATE, frames=99)[0],
        soundfile.read(f"{root}/a.raw", frames=99, **raw_format)[0],
        next(soundfile.blocks(f"{root}/a.flac", 99, start=RATE)),
        [info.frames, info.name == f"{root}/a.flac"],
    ]


def by_av(root):
    import av

    with av.open(f"{root}/large.avi") as video:
        video.seek(2_000_000)
        late = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    sound = av.open(file=f"{root}/a.flac", mode="r")
    return [late, next(sound.decode(audio=0)).to_ndarray(), sound.name == f"{root}/a.flac"]


def by_decord(root):
    import decord

    video = decord.VideoReader(f"{root}/large.avi", num_threads=1)
    sound = decord.AudioReader(f"{root}/a.wav")
    return [video.get_batch([30, 2]).asnumpy(), sound[100:200].asnumpy()]


def by_torchcodec(root):
    from torchcodec import decoders

    return [
        decoders.VideoDecoder(f"{root}/large.avi")[30].numpy(),
        decoders.AudioDecoder(f"{root}/a.wav").get_samples_played_in_range(1, 2).data.numpy(),
        decoders.WavDecoder(source=f"{root}/a.wav").get_all_samples().data.numpy(),
    ]


def write_raster(path, side, **options):
    import rasterio

    shape = {"width": side, "height": side, "count": 1, "dtype": "uint8"}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 500, 0, -2, 900)}
    with rasterio.open(path, "w", **shape, **place, **options) as raster:
        raster.write(noise(1, side, side))


def write_rasters(folder):
    write_raster(folder / "tiled.tif", 1024, tiled=True)
    write_raster(folder / "small.tif", 16)
    write_raster(folder / "beside.tif", 600, profile="baseline", tfw="yes")  # .tfw and .aux.xml
    write_raster(folder / "envi.dat", 16, driver="ENVI")  # .hdr


def by_rasterio(root):
    import rasterio

    results = []
    for name in ("tiled.tif", "small.tif", "beside.tif", "envi.dat"):
        with rasterio.open(f"{root}/{name}") as raster:
            assert os.path.basename(raster.name) == name
            results += [raster.read(window=((9, 500), (3, 9))), raster.crs.to_epsg()]
            results += [raster.bounds, raster.read_masks(1).sum(), raster.overviews(1)]
    return results


def write_volumes(folder):
    import SimpleITK

    volume = SimpleITK.GetImageFromArray(noise(5, 300, 300))
    volume.SetSpacing((0.5, 0.5, 2))
    for name in ("1.2.mhd", "a.nii.gz", "a.nhdr", "pair.hdr"):
        SimpleITK.WriteImage(volume, folder / name)
    # Headers whose voxels are in files of other names, and in another folder.
    header, _, _ = (folder / "1.2.mhd").read_text().partition("ElementDataFile")
    (folder / "series/more").mkdir(parents=True)
    slices = [f"slice{number:02}.raw" for number in range(5)]
    for name, pixels in zip(slices, noise(5, 300, 300), strict=True):
        pixels.tofile(folder / name)
    for name, entry in [
        ("series/up.mhd", "../1.2.raw"),
        ("list.mhd", "\n".join(["LIST", *slices])),
        ("pattern.mhd", "slice%02d.raw 0 4 1"),
    ]:
        (folder / name).write_text(f"{header}ElementDataFile = {entry}\n")

    writer = SimpleITK.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number, name in enumerate(["c", "a", "b", "more/d"]):
        picture = volume[:40, :40, number]
        picture.SetMetaData("0020|000e", "1.2.3")
        picture.SetMetaData("0020|0013", str(number))
        writer.SetFileName(str(folder / f"series/{name}.dcm"))
        writer.Execute(picture)


def by_simpleitk(root):
    import SimpleITK

    names = ["1.2.mhd", "a.nii.gz", "a.nhdr", "pair.img", "series/up.mhd", "list.mhd"]
    images = [SimpleITK.ReadImage(f"{root}/{name}") for name in [*names, "pattern.mhd"]]
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(f"{root}/1.2.mhd")
    reader.ReadImageInformation()
    assert reader.GetFileName() == f"{root}/1.2.mhd"

    series = SimpleITK.ImageSeriesReader()
    paths = series.GetGDCMSeriesFileNames(f"{root}/series")
    images.append(SimpleITK.ReadImage(paths))
    return [
        *map(SimpleITK.GetArrayFromImage, images),
        reader.GetSpacing(),
        [os.path.relpath(path, root) for path in paths],
        len(series.GetGDCMSeriesFileNames(f"{root}/series", "", False, True)),
        series.GetGDCMSeriesIDs(f"{root}/series"),
    ]


def by_pydicom(root):
    import pydicom

    return [pydicom.dcmread(f"{root}/series/a.dcm", defer_size=99).pixel_array]


def write_zarr(folder):
    import zarr

    zarr.open(str(folder / "a.zarr"), mode="w", shape=(40, 9), chunks=(4, 9))[:] = noise(40, 9)


def by_zarr(root):
    import zarr

    return [zarr.open(f"{root}/a.zarr", mode="r")[3:14]]


class Reads:
    """Each sample is what one of the functions reads below `root`."""

    def __init__(self, root, functions):
        self.root = root
        self.functions = functions

    def __len__(self):
        return len(self.functions)

    def __getitem__(self, index):
        return self.functions[index](self.root)
