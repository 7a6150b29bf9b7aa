"""Guard against compressed files that are damaged or expand without limit. Only their headers are read."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nncov.errors import NncovError, describe_error

MAX_DEFLATE_RATIO = 1032
# Real data shrinks to a tenth or so. Little but one repeated value comes near the most that deflate can do.
MAX_EXPANSION = 200
MAX_UNCHECKED_BYTES = 2**30

_DAMAGE_ERRORS = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, NotImplementedError, RuntimeError)


@contextmanager
def report_damage(name: object) -> Iterator[None]:
    """Turn the errors that libraries raise for a damaged file into one that names the file."""
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise NncovError(
            f"{name} is truncated or damaged ({describe_error(error)}). Save or download it again."
        ) from error


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    """Raise an error if a file would unpack to far more than real data does."""
    stored_bytes = path.stat().st_size
    if unpacked_bytes > max(MAX_UNCHECKED_BYTES, MAX_EXPANSION * stored_bytes):
        raise NncovError(
            f"{path} expands from {stored_bytes:,} to {unpacked_bytes:,} bytes, over the limit of {MAX_EXPANSION} "
            f"times for more than {MAX_UNCHECKED_BYTES // 2**30} GiB. If that is right, save it uncompressed."
        )


def zip_sizes(path: Path) -> dict[str, int]:
    """Check that a zip file is safe to unpack, and return the unpacked size of each member."""
    with report_damage(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    # Python unpacks a block of bzip2 or LZMA at once, however large that makes it.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise NncovError(f"{path} is compressed by another method than deflate. Save it again with NumPy or torch.")
    # The sum is checked, because members may overlap.
    check_expansion(path, sum(member.file_size for member in members))
    return {member.filename: member.file_size for member in members}
