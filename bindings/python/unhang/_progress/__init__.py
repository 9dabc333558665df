"""The progress bar. It takes no lock between processes, and a full pipe stops nobody.

It imports only the modules at the top of the package.
"""

from unhang._progress.bar import progress

__all__ = ["progress"]

progress.__module__ = __name__
