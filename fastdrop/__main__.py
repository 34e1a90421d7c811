"""`python -m fastdrop` prints the version, the backends and the thread count."""

from . import __version__, backends, get_backend, get_num_threads

print(f"fastdrop {__version__}")
print(f"backend: {get_backend()}")
print(f"available backends: {', '.join(backends())}")
print(f"threads: {get_num_threads()}")
