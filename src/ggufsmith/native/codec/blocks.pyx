# cython: language_level=3
"""The typed boundary of the C codec. `ggufsmith.quant.codec` checks types and shapes."""

from libc.stdint cimport uint8_t


cdef extern from "codec.h" nogil:
    enum: CODEC_PANEL
    enum: MOST_CODECS

    struct codec_rows:
        const uint8_t *stored
        int type
        size_t rows, width
        const float *importance
        const float *upper

    struct codec:
        const char *isa
        bint encode(int type, const codec_rows *source, uint8_t *stored) nogil
        void decode(int type, const uint8_t *stored, size_t count, float *values) nogil

    const codec *codec_available(int index)


PANEL = CODEC_PANEL
# Asked once: in a virtual machine, each question to the processor is a trip to the host.
cdef const codec *_codecs[MOST_CODECS]
_isas = []
for _index in range(MOST_CODECS):
    _codecs[_index] = codec_available(_index)
    if not _codecs[_index]:
        break
    _isas.append(_codecs[_index].isa.decode())
ISAS = tuple(_isas)


def encode(
    str isa,
    int type,
    const uint8_t[:, ::1] values,
    int values_type,
    size_t width,
    uint8_t[:, ::1] stored,
    const float[::1] importance=None,
    const float[:, ::1] upper=None,
):
    cdef const codec *chosen = _codecs[ISAS.index(isa)]
    cdef uint8_t *target = &stored[0, 0]
    cdef codec_rows source
    cdef bint held
    source.stored = &values[0, 0]
    source.type = values_type
    source.rows = values.shape[0]
    source.width = width
    source.importance = NULL if importance is None else &importance[0]
    source.upper = NULL if upper is None else &upper[0, 0]
    with nogil:
        held = chosen.encode(type, &source, target)
    return held


def decode(str isa, int type, const uint8_t[::1] stored, float[::1] values):
    cdef const codec *chosen = _codecs[ISAS.index(isa)]
    cdef const uint8_t *source = &stored[0]
    cdef float *target = &values[0]
    cdef size_t count = values.shape[0]
    with nogil:
        chosen.decode(type, source, count, target)
