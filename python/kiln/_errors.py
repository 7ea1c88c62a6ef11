class Error(RuntimeError):
    """Every failure that Kiln reports."""


class InputError(Error, ValueError):
    """A mistake in a call, in a kernel's source or in a file."""


class Finding(Error):
    """A fault that the simulator found in a kernel. The message begins with its kind."""
