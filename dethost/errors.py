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


class OutOfRangeError(ArgumentError, IndexError):
    """A step, index or epoch does not exist."""


class FormatError(ArgumentError):
    """A stored state, index or lock file is malformed, or of a format version that is too new."""


class ForkError(ArgumentError):
    """Something that cannot survive a fork is used after one."""

    @classmethod
    def of(cls, what: str) -> "ForkError":
        """Returns the error for an event before the fork, such as "JAX was started"."""
        return cls(
            f"{what} before this process was forked, and would hang here. Start processes with "
            "multiprocessing.get_context('spawn'), and make the loader inside them."
        )


class MissingLibraryError(ArgumentError, ImportError):
    """Something needs TensorFlow, TFDS or array_record, which dethost-lite does not bring."""


class WorkerError(Error):
    """A worker process has died, or could not load the pipeline."""


class AgreementError(Error):
    """The hosts of a job have different settings, or one of them did not arrive."""
