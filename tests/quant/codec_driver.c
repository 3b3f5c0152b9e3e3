/* codec_driver ROWS WIDTH SOURCE TYPE...
 *
 * Reads rows of the type SOURCE, importance and, unless they are wider than a panel, a Cholesky
 * factor from standard input. For each type, writes the rows encoded plainly, with importance and
 * with that factor's feedback, each followed by its decoding; or in their place, "refused".
 * Every buffer has its exact size, so that a sanitizer sees any access past it. */
#include <stdio.h>
#include <stdlib.h>

#include "codec.c"

static void *read_bytes(size_t count) {
    void *data = malloc(count);
    if (fread(data, 1, count, stdin) != count) exit(1);
    return data;
}

int main(int argc, char **argv) {
    size_t rows = atoi(argv[1]), width = atoi(argv[2]), count = rows * width;
    int source_type = atoi(argv[3]);
    uint8_t *values = read_bytes(bytes_of(source_type, count));
    float *importance = read_bytes(4 * width);
    float *upper = width <= CODEC_PANEL ? read_bytes(4 * width * width) : NULL;
    float *decoded = malloc(4 * count);
    for (int i = 4; i < argc; i++) {
        int type = atoi(argv[i]);
        uint8_t *stored = malloc(bytes_of(type, count));
        for (int way = 0; way < (upper ? 3 : 2); way++) {
            struct codec_rows source = {
                values, source_type, rows, width, way ? importance : NULL, way == 2 ? upper : NULL,
            };
            if (!encode(type, &source, stored)) {
                fputs("refused", stdout);
                continue;
            }
            decode(type, stored, count, decoded);
            fwrite(stored, 1, bytes_of(type, count), stdout);
            fwrite(decoded, 4, count, stdout);
        }
        free(stored);
    }
    return 0;
}
