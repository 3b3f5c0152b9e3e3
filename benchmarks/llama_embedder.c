// llama_embedder MODEL THREADS LIMIT TEXTS VECTORS
//
// Embeds the lines of TEXTS, each cut to LIMIT tokens, as llama-embedding does, but keeps the model
// loaded between rounds. Each line of input, "FLASH_ATTENTION BATCH", packs texts into batches of up
// to BATCH tokens (a longer text goes alone), writes VECTORS, and answers with the seconds that it
// took by the clock and of the processor.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_TOKENS = 512, MOST_TEXTS = 64, LONGEST_LINE = 1 << 14 };

static void only_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void run_batch(struct llama_context *context, struct llama_batch *batch, int texts, FILE *out) {
    if (llama_encode(context, *batch)) exit(1);
    int width = llama_model_n_embd(llama_get_model(context));
    for (int text = 0; text < texts; text++)
        fwrite(llama_get_embeddings_seq(context, text), sizeof(float), width, out);
    batch->n_tokens = 0;
}

int main(int argc, char **argv) {
    llama_log_set(only_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;

    struct llama_context *contexts[2];
    for (int flash = 0; flash < 2; flash++) {
        struct llama_context_params settings = llama_context_default_params();
        settings.n_threads = settings.n_threads_batch = atoi(argv[2]);
        settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
        settings.embeddings = settings.kv_unified = true;
        settings.n_seq_max = MOST_TEXTS;
        settings.n_ctx = settings.n_batch = settings.n_ubatch = MOST_TOKENS;
        if (!(contexts[flash] = llama_init_from_model(model, settings))) return 1;
    }

    static char line[LONGEST_LINE];
    static llama_token ids[LONGEST_LINE];
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    struct llama_batch batch = llama_batch_init(MOST_TOKENS, 0, 1);
    for (int limit = atoi(argv[3]), flash, most; scanf("%d %d", &flash, &most) == 2;) {
        FILE *in = fopen(argv[4], "r"), *out = fopen(argv[5], "wb");
        int64_t start = llama_time_us(), texts = 0;
        clock_t used = clock();
        while (fgets(line, sizeof line, in)) {
            int count = llama_tokenize(vocabulary, line, strlen(line), ids, LONGEST_LINE, true, true);
            if (count > limit) ids[limit - 1] = ids[count - 1], count = limit;
            if (texts == MOST_TEXTS || (texts && batch.n_tokens + count > most))
                run_batch(contexts[flash], &batch, texts, out), texts = 0;
            for (int i = 0; i < count; i++, batch.n_tokens++) {
                int at = batch.n_tokens;
                batch.token[at] = ids[i], batch.pos[at] = i, batch.logits[at] = true;
                batch.n_seq_id[at] = 1, batch.seq_id[at][0] = texts;
            }
            texts++;
        }
        run_batch(contexts[flash], &batch, texts, out);
        double seconds = (llama_time_us() - start) / 1e6, busy = (double)(clock() - used) / CLOCKS_PER_SEC;
        fclose(in), fclose(out);
        printf("%f %f\n", seconds, busy);
        fflush(stdout);
    }
    return 0;
}
