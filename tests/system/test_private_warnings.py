import warnings

from lazyres._os.private.python import set_warning_state, warning_state


def test_the_state_is_all_that_catch_warnings_replaces():
    with warnings.catch_warnings(record=True) as outer:
        warnings.simplefilter("always")
        state = warning_state()
        with warnings.catch_warnings(record=True) as inner:
            warnings.simplefilter("ignore")
            set_warning_state(*state)
            warnings.warn("seen", stacklevel=1)
    assert (len(outer), inner) == (1, []), "Python has changed how warnings keeps its state"
