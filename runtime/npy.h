// NumPy's .npy format: the magic bytes, a version, the length of a header, the header as a Python dict, the elements.
#pragma once

#define NPY_MAGIC "\x93NUMPY"
#define NPY_KIND_LETTERS "buifc" // in the order of DTypeKind

enum { NPY_MAGIC_BYTES = sizeof NPY_MAGIC - 1 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the host's byte order is taken to be '<'");
