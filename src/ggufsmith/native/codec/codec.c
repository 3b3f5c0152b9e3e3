/* Compiled once for each instruction set, which the build names in ISA. */
#include "codec.h"

#include "decode.h"
#include "encode.h"
#include "floats.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "GGUF's numbers are little-endian");

static bool encode(int type, const struct codec_rows *source, uint8_t *stored) {
    const size_t count = source->rows * source->width;
    if (type == F32) return encode_floats(F32, source->values, count, stored);
    if (type == F16) return encode_floats(F16, source->values, count, stored);
    if (type == BF16) return encode_floats(BF16, source->values, count, stored);
    return encode_blocks(type, source, stored);
}

static void decode(int type, const uint8_t *stored, size_t count, float *values) {
    if (type == F32) memcpy(values, stored, 4 * count);
    if (type == F16) decode_floats(F16, stored, count, values);
    if (type == BF16) decode_floats(BF16, stored, count, values);
    WITH_FORMAT(type, decode_blocks, stored, count, values)
}

#define DEFINE_CODEC(isa) const struct codec codec_##isa = {#isa, encode, decode}
#define EXPAND(macro, argument) macro(argument)
EXPAND(DEFINE_CODEC, ISA);
