"""The only package that handles pointers: each module allocates for one kernel, selects a variant and launches it."""

from pkgutil import extend_path

from gnnsparse.kernels.extension import check_extension

__path__ = extend_path(__path__, __name__)  # the extension is in the installed copy; see gnnsparse/__init__.py
check_extension()
