"""Make `shutil.copy2` use its portable implementation: Wine 8 does not implement CopyFile2."""

import _winapi

del _winapi.CopyFile2
