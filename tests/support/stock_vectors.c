// stock_vectors MODEL OUTPUT TEXT...: each text's pooled vector as float32, not normalised.
// llama-embedding does the same, but can exit before it has printed them all.
#include <llama.h>
#include <stdio.h>
#include <string.h>

enum { MOST_TOKENS = 512 };

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model_params placement = llama_model_default_params();
    ggml_backend_dev_t no_devices[] = {NULL};
    placement.devices = no_devices;
    struct llama_model *model = llama_model_load_from_file(argv[1], placement);
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.embeddings = true;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.n_ctx = settings.n_batch = settings.n_ubatch = MOST_TOKENS;
    struct llama_context *context = llama_init_from_model(model, settings);
    FILE *out = fopen(argv[2], "wb");
    if (!context || !out) return 1;

    for (char **text = argv + 3; *text; text++) {
        llama_token ids[MOST_TOKENS];
        int count = llama_tokenize(llama_model_get_vocab(model), *text, strlen(*text), ids, MOST_TOKENS, true, true);
        llama_memory_clear(llama_get_memory(context), true);
        if (count < 1 || llama_decode(context, llama_batch_get_one(ids, count))) return 1;
        fwrite(llama_get_embeddings_seq(context, 0), sizeof(float), llama_model_n_embd(model), out);
    }
    return fclose(out);
}
