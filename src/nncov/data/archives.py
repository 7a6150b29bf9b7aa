"""What a compressed file may claim to hold. Checked from its headers, before anything is unpacked."""

import zipfile
from pathlib import Path

from nncov.data.stored import reading
from nncov.errors import NncovError

MAX_DEFLATE_RATIO = 1032
# Real data shrinks to a tenth or so. Little but one repeated value comes near the most that deflate can do.
MAX_EXPANSION, MAX_UNCHECKED_BYTES = 200, 2**30


def check_expansion(path: Path, unpacked: int) -> None:
    stored = path.stat().st_size
    if unpacked > max(MAX_UNCHECKED_BYTES, MAX_EXPANSION * stored):
        raise NncovError(
            f"{path} expands from {stored:,} to {unpacked:,} bytes, over the limit of {MAX_EXPANSION} times for more "
            f"than {MAX_UNCHECKED_BYTES // 2**30} GiB. If that is right, save it uncompressed."
        )


def zip_sizes(path: Path) -> dict[str, int]:
    """Each member's unpacked size."""
    with reading(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    # Python unpacks a block of bzip2 or LZMA whole, however large that makes it.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise NncovError(f"{path} is compressed by another method than deflate. Save it again with NumPy or torch.")
    # The sum, because members may overlap.
    check_expansion(path, sum(member.file_size for member in members))
    return {member.filename: member.file_size for member in members}
