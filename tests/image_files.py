"""Image files of kinds that Pillow does not write."""

import struct
import zlib

import numpy as np


def packed(values, bits):
    """Each row's values, most significant bit first."""
    rows = np.asarray(values, np.uint16).reshape(len(values), -1, 1)
    return np.packbits(((rows >> np.arange(bits)[::-1]) & 1).reshape(len(values), -1).astype(bool), axis=1)


def png(values, bits, **chunks):
    """Grey, or RGB if the values have a third axis."""
    header = struct.pack(">IIBB3x", values.shape[1], values.shape[0], bits, 2 * (values.ndim == 3))
    rows = zlib.compress(np.pad(packed(values, bits), ((0, 0), (1, 0))).tobytes())
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in {"IHDR": header, **chunks, "IDAT": rows, "IEND": b""}.items():
        body = name.encode() + data
        content += struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
    return content


def tiff(values, bits, white_is_zero=False, signed=False):
    data = (values.astype("<u2") if bits == 16 else packed(values, bits)).tobytes()
    height, width = values.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: 1 - white_is_zero, 273: 8, 277: 1}
    tags |= {278: height, 279: len(data), 339: 1 + signed}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + table + bytes(4)
    )


def pnm(values, most):
    header = f"P{values.ndim + 3} {values.shape[1]} {values.shape[0]} {most}\n"
    return header.encode() + values.astype(">u2").tobytes()
