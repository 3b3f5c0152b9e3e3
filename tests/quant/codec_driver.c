/* codec_driver ROWS WIDTH TYPE...
 *
 * Reads f32 values, importance and a Cholesky factor from standard input. For each type, writes
 * the values encoded plainly, with importance and with feedback, each followed by its decoding.
 * Every buffer has its exact size, so that a sanitizer sees any access past it. */
#include <stdio.h>
#include <stdlib.h>

#include "codec.c"

static float *read_floats(size_t count) {
    float *values = malloc(4 * count);
    if (fread(values, 4, count, stdin) != count) exit(1);
    return values;
}

int main(int argc, char **argv) {
    size_t rows = atoi(argv[1]), width = atoi(argv[2]), count = rows * width;
    float *values = read_floats(count), *importance = read_floats(width);
    float *upper = read_floats(width * width);
    float *decoded = malloc(4 * count);
    for (int i = 3; i < argc; i++) {
        int type = atoi(argv[i]);
        uint8_t *stored = malloc(bytes_of(type, count));
        for (int way = 0; way < 3; way++) {
            struct codec_rows source = {
                (uint8_t *)values, F32, rows, width, way ? importance : NULL,
                way == 2 ? upper : NULL,
            };
            if (!encode(type, &source, stored)) return 1;
            decode(type, stored, count, decoded);
            fwrite(stored, 1, bytes_of(type, count), stdout);
            fwrite(decoded, 4, count, stdout);
        }
        free(stored);
    }
    return 0;
}
