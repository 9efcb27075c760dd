"""Image files of kinds that Pillow does not write."""

import struct
import zlib

import numpy as np


def packed(values, bits):
    """Each row's values, most significant bit first."""
    rows = np.asarray(values, np.uint16).reshape(len(values), -1, 1)
    return np.packbits(((rows >> np.arange(bits)[::-1]) & 1).reshape(len(values), -1).astype(bool), axis=1)


def png(values, bits, **chunks):
    """Grey, or RGB or RGBA if the values have a third axis."""
    kind = {(): 0, (3,): 2, (4,): 6}[values.shape[2:]]
    header = struct.pack(">IIBB3x", values.shape[1], values.shape[0], bits, kind)
    rows = zlib.compress(np.pad(packed(values, bits), ((0, 0), (1, 0))).tobytes())
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in {"IHDR": header, **chunks, "IDAT": rows, "IEND": b""}.items():
        body = name.encode() + data
        content += struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
    return content


def tiff(values, bits, white_is_zero=False, signed=False, planar=False, deflate=False, most=None):
    """Grey or RGB, with alpha if the third axis has a channel to spare. `most` is its MaxSampleValue."""
    height, width, channels = (values := np.atleast_3d(values)).shape
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [(plane.astype("<u2") if bits == 16 else packed(plane, bits)).tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    sizes = [len(strip) for strip in strips]
    *starts, end = np.cumsum([8, *sizes])
    tags = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if deflate else 1]}
    tags |= {262: [2 if channels > 2 else 1 - white_is_zero], 273: starts, 277: [channels], 278: [height]}
    tags |= {279: sizes, 281: [most] * channels if most else [], 284: [1 + planar]}
    tags |= {338: [2] * (channels in (2, 4)), 339: [1 + signed] * channels}
    entries, long_values = [], b""
    for tag, numbers in tags.items():
        field = struct.pack(f"<{len(numbers)}H", *numbers)
        if len(field) > 4:
            field, long_values = struct.pack("<I", end + len(long_values)), long_values + field
        if numbers:
            entries.append(struct.pack("<HHI4s", tag, 3, len(numbers), field))
    header = b"II*\0" + struct.pack("<I", end + len(long_values))
    return b"".join([header, *strips, long_values, struct.pack("<H", len(entries)), *entries, bytes(4)])


def pnm(values, most):
    header = f"P{values.ndim + 3} {values.shape[1]} {values.shape[0]} {most}\n"
    return header.encode() + values.astype(">u2").tobytes()
