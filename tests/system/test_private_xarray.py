from xarray.backends import CachingFileManager

from lazyres._os.private.data_libraries import has_open_file


def test_a_file_manager_finds_its_file_in_a_cache_by_its_key():
    manager = CachingFileManager(open, __file__)
    manager.acquire()
    assert has_open_file(manager)
    manager.close()
    assert not has_open_file(manager)
