/* Compiled once for each instruction set, which the build names in ISA. */
#include "codec.h"

#include "decode.h"
#include "encode.h"
#include "floats.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "GGUF's numbers are little-endian");

INLINE bool encode_as_floats(enum type type, const struct codec_rows *source, uint8_t *stored) {
    const size_t count = source->rows * source->width;
    if (source->type == F32) return recode_floats(F32, source->stored, count, type, stored);
    if (source->type == F16) return recode_floats(F16, source->stored, count, type, stored);
    if (source->type == BF16) return recode_floats(BF16, source->stored, count, type, stored);
    _Alignas(floats) float values[4 * CODEC_PANEL];
    for (size_t done = 0, part = 4 * CODEC_PANEL; done < count; done += part) {
        if (part > count - done) part = count - done;
        decode(source->type, source->stored + bytes_of(source->type, done), part, values);
        if (!recode_floats(F32, (uint8_t *)values, part, type, stored + bytes_of(type, done)))
            return false;
    }
    return true;
}

static bool encode(int type, const struct codec_rows *source, uint8_t *stored) {
    if (type == F32) return encode_as_floats(F32, source, stored);
    if (type == F16) return encode_as_floats(F16, source, stored);
    if (type == BF16) return encode_as_floats(BF16, source, stored);
    return encode_blocks(type, source, stored);
}

#define DEFINE_CODEC(isa) const struct codec codec_##isa = {#isa, encode, decode}
#define EXPAND(macro, argument) macro(argument)
EXPAND(DEFINE_CODEC, ISA);
