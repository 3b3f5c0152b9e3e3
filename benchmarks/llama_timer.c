// llama_timer MODEL THREADS FLASH_ATTENTION SEQUENCES POSITIONS
//
// Makes llama-bench's calls with its settings, but keeps the model and its cache loaded between
// rounds. Each line of input, "DEPTH TOKENS STEPS", rewinds every sequence to DEPTH, runs STEPS
// batches of TOKENS random tokens for each, and answers with the seconds that they took.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static void only_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
    int sequences = atoi(argv[4]), positions = atoi(argv[5]);
    llama_log_set(only_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;

    struct llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = atoi(argv[2]);
    settings.flash_attn_type =
        atoi(argv[3]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.n_seq_max = sequences;
    settings.n_ctx = sequences * positions;
    settings.swa_full = false;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;

    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), depth, tokens, steps;
    struct llama_batch batch = llama_batch_init(sequences * positions, 0, 1);
    while (scanf("%d %d %d", &depth, &tokens, &steps) == 3) {
        for (int sequence = 0; sequence < sequences; sequence++)
            llama_memory_seq_rm(llama_get_memory(context), sequence, depth, -1);
        int64_t start = llama_time_us();
        for (int step = 0; step < steps; step++, depth += tokens) {
            batch.n_tokens = sequences * tokens;
            for (int i = 0; i < batch.n_tokens; i++) {
                batch.token[i] = rand() % vocabulary;
                batch.pos[i] = depth + i % tokens;
                batch.n_seq_id[i] = 1;
                batch.seq_id[i][0] = i / tokens;
                batch.logits[i] = i % tokens == tokens - 1;
            }
            if (llama_decode(context, batch)) return 1;
            llama_synchronize(context);
        }
        printf("%f\n", (llama_time_us() - start) / 1e6);
        fflush(stdout);
    }
    return 0;
}
