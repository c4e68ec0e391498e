"""The errors that dethost raises."""


class Error(Exception):
    """The base class of every error that dethost raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong type."""


class DataError(Error):
    """Stored data is missing, unreadable, damaged or not what its metadata says."""


class ExampleError(Error, ValueError):
    """An example could not be decoded, preprocessed or fitted into a batch."""
