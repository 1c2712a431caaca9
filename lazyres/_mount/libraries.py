"""The table of the libraries that open files in C, and are taught to see a mount.

None of them is imported: each is patched once the program imports it.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from lazyres._mount import handover as gets
from lazyres._mount.archive_objects import patch_tarfile, patch_zipfile
from lazyres._mount.calls import refuse_writing
from lazyres._mount.folder import MountedPath
from lazyres._mount.handover import Call
from lazyres._mount.patching import (
    BuiltinPatch,
    Function,
    Patcher,
    Patches,
    diverted,
    stand_in_class,
)
from lazyres._os import gevent
from lazyres._os.private.python import is_mutable_class
from lazyres._runtime.held_locks import must_keep_turn
from lazyres._runtime.waits import no_yield


class Row(NamedTuple):
    module: str
    #: A function, a class or a method in that module.
    name: str
    #: The keyword of the path, which is the first argument. None for a reader that holds its paths.
    keyword: str | None
    #: Makes the call with a file object or with a copy.
    gets: Function
    #: Tells a call that would write, which is refused.
    writes: Callable[[Call], bool] = lambda call: False


def _has_write_mode(call: Call) -> bool:
    return call.argument(0, "mode") not in ("r", "rb", None)


def _has_write_flags(call: Call) -> bool:
    return bool(call.argument(0, "flags", 0) & 3)  # FILE_STORAGE_WRITE and FILE_STORAGE_APPEND


ROWS = [
    # These get a file object.
    Row("av", "open", "file", gets.file_object, _has_write_mode),
    Row("h5py", "File", "name", gets.file_object_for_h5py, _has_write_mode),
    Row("pyarrow.parquet", "ParquetFile", "source", gets.file_object_for_parquet),
    Row("pyarrow.parquet", "read_metadata", "where", gets.file_object),
    Row("pyarrow.parquet", "read_schema", "where", gets.file_object),
    Row("soundfile", "SoundFile", "file", gets.file_object_for_soundfile, _has_write_mode),
    Row("torchcodec.decoders", "AudioDecoder", "source", gets.file_object_for_torchcodec),
    Row("torchcodec.decoders", "VideoDecoder", "source", gets.file_object_for_torchcodec),
    Row("torchcodec.decoders", "WavDecoder", "source", gets.file_object_for_torchcodec),
    # These get a copy.
    Row("cv2", "FileStorage", "filename", gets.open_copy, _has_write_flags),
    Row("cv2", "VideoCapture", "filename", gets.open_copy_for_video_capture),
    Row("cv2", "VideoCapture.open", "filename", gets.open_copy_for_video_capture),
    Row("cv2", "haveImageReader", "filename", gets.copy),
    Row("cv2", "imcount", "filename", gets.copy),
    Row("cv2", "imread", "filename", gets.copy),
    Row("cv2", "imreadWithMetadata", "filename", gets.copy),
    Row("cv2", "imreadanimation", "filename", gets.copy),
    Row("cv2", "imreadmulti", "filename", gets.copy),
    Row("cv2", "readOpticalFlow", "path", gets.copy),
    Row("decord", "AudioReader", "uri", gets.copy),
    Row("decord", "VideoReader", "uri", gets.open_copy),  # it would read a file object into memory
    Row("lmdb", "Environment", "path", gets.open_copy_for_lmdb),  # which is `lmdb.open`
    Row("pyarrow.parquet", "read_table", "source", gets.copy_of_table),  # and `pandas.read_parquet`
    Row("rasterio", "open", "fp", gets.open_copy_for_rasterio, _has_write_mode),
    Row("safetensors", "safe_open", "filename", gets.open_copy),  # for each `load_file` too
    Row("SimpleITK", "ImageFileReader.Execute", None, gets.copies_for_image_reader),  # `ReadImage`
    Row("SimpleITK", "ImageFileReader.ReadImageInformation", None, gets.copies_for_image_reader),
    Row("SimpleITK", "ImageSeriesReader.Execute", None, gets.copies_for_image_reader),
    Row("SimpleITK", "ImageSeriesReader.GetGDCMSeriesFileNames", "directory", gets.copy_of_dicoms),
    Row("SimpleITK", "ImageSeriesReader.GetGDCMSeriesIDs", "directory", gets.copy_of_dicoms),
    Row("torchvision.io.image", "read_file", "path", gets.copy),  # for `decode_image` too
    # This one opens files in Python, but would give a wrong answer.
    Row("filecmp", "cmp", "f1", gets.comparison_of_content),
]
if sys.platform == "win32":
    ROWS.append(Row("torch.serialization", "load", "f", gets.path_unless_mapped))


def _patches_for(name: str, module: ModuleType) -> Patches:
    patches: Patches = {}
    for row in ROWS:
        if row.module == name:
            patches |= _patches_for_row(row, module)
    return patches


def _patches_for_row(row: Row, module: ModuleType) -> Patches:
    name, _, method_name = row.name.partition(".")
    found = getattr(module, name, None)
    if method_name:
        found = inspect.getattr_static(found, method_name, None)
    if found is None:  # not in this release
        return {}

    if isinstance(found, type):
        # A changed `__init__` also reaches subclasses. But a class in C may not allow it.
        if "__init__" not in vars(found) or not is_mutable_class(found):
            return {found: stand_in_class(found, _patch(row, found, is_method=False), row.module)}
        method = vars(found)["__init__"]
        return {method: _patch(row, method, is_method=True)}
    if isinstance(found, staticmethod) and method_name:
        return {found.__func__: _patch(row, found.__func__, is_method=False)}
    patch = _patch(row, found, is_method=bool(method_name))
    if inspect.isbuiltin(found):
        patch = BuiltinPatch(patch, row.module, row.name)
    return {found: patch}


def _patch(row: Row, original: Function, is_method: bool) -> Function:
    name = f"{row.module}.{row.name}"
    if row.keyword is None:
        patch: Function = row.gets(original, name)
        return patch

    def on_mount(mounted: MountedPath, *args: Any, **options: Any) -> Any:
        if is_method:
            call = Call(name, original, args[0], mounted, args[1:], options)
        else:
            call = Call(name, original, None, mounted, args, options)
        if row.writes(call):
            refuse_writing(mounted)
        # The caller expects no wait, and may hold a lock, as rioxarray does around each call.
        # Under gevent no lock can be seen, which would end all overlap.
        if not gevent.is_patched("threading") and must_keep_turn():
            with no_yield():
                return row.gets(call)
        return row.gets(call)

    return diverted(original, on_mount, row.keyword, position=1 if is_method else 0)


def mounted_path_of(h5_file: object) -> str | None:
    """The path with which an `h5py.File` was opened, if that lies in a mount."""
    path: str | None = vars(h5_file).get("_lazyres_mounted_path")
    return path


#: For each module, the function that gives its patches once it is imported.
PATCHERS: dict[str, Patcher] = {
    **{row.module: functools.partial(_patches_for, row.module) for row in ROWS},
    "tarfile": patch_tarfile,
    "zipfile": patch_zipfile,
}
