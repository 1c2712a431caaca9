"""torchcodec on a mount. It runs in a program of its own, which is told where FFmpeg is."""

import sys
import wave

import pytest

from tests.support import ROOT, libraries, run_script
from tests.support.mount import data  # noqa: F401

SOURCE = """
    import sys, lazyres, numpy, pytest
    from testbed import slow_s3
    from tests.support import epoch, libraries, loader

    with slow_s3.running(sys.argv[1], delay_ms=3) as server:
        root = lazyres.mount("s3://bucket/data", endpoint_url=server.url)
        expected = libraries.by_torchcodec(f"{sys.argv[1]}/bucket/data")
        dataset = libraries.Reads(root, [libraries.by_torchcodec] * 8)
        batches = loader(dataset, kind=lazyres.DataLoader, concurrency="auto")
        numpy.testing.assert_equal(epoch(batches), [expected] * 8)

        from torchcodec.decoders import AudioDecoder

        sound = AudioDecoder(f"{root}/a.wav")
        with open(f"{sys.argv[1]}/bucket/data/a.wav", "ab") as file:
            file.write(b"more")
        with pytest.raises(lazyres.ChangedError):  # and not fewer samples
            sound.get_all_samples()
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="torchcodec has no build")
def test_decoders_give_what_they_give_from_the_folder(data, tmp_path):  # noqa: F811
    libraries.write_video(data / "large.avi", frames=40)
    with wave.open(str(data / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, libraries.RATE, 0, "NONE", ""))
        sound.writeframes(libraries.noise(8_000_000).tobytes())
    folder = str(ROOT / ".tools/ffmpeg/lib")
    search = {"LD_LIBRARY_PATH": folder, "DYLD_FALLBACK_LIBRARY_PATH": folder}
    run_script(tmp_path, SOURCE, tmp_path, env=search)
