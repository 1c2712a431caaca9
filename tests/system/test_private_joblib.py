import io
import pickle

import joblib
import numpy as np

from lazyres._os.private import data_libraries as private


def test_numpy_unpickler_is_where_it_was():
    moved = f"joblib {joblib.__version__} has changed numpy_pickle.NumpyUnpickler"
    joblib.dump(np.arange(3), file := io.BytesIO())
    assert b"joblib.numpy_pickle" in file.getvalue(), moved
    assert hasattr(joblib.numpy_pickle, "NumpyUnpickler"), moved
    unpickler = private.unpickler_for(io.BytesIO(file.getvalue()))
    assert isinstance(unpickler, pickle._Unpickler), moved  # whose `find_class` can be replaced
    assert unpickler.load().tolist() == [0, 1, 2], moved
