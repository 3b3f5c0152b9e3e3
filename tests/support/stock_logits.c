/* stock_logits MODEL OUT STEP ID...: llama.cpp's float32 logits, STEP tokens at a time.
   The variable STOCK_LORA may name an adapter. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int count = argc - 4;
    llama_backend_init();

    ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params loading = llama_model_default_params();
    loading.devices = no_devices;
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;

    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = running.n_batch = count;
    running.n_ubatch = atoi(argv[3]);
    running.n_threads = running.n_threads_batch = 1;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; /* which accumulates in f16 */
    struct llama_context *context = llama_init_from_model(model, running);
    if (!context) return 1;

    if (getenv("STOCK_LORA")) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, getenv("STOCK_LORA"));
        float scale = 1;
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
    }

    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = atoi(argv[4 + i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    if (llama_decode(context, batch)) return 1;

    size_t floats = (size_t)count * llama_vocab_n_tokens(llama_model_get_vocab(model));
    FILE *out = fopen(argv[2], "wb");
    return !out || fwrite(llama_get_logits(context), sizeof(float), floats, out) != floats ||
           fclose(out);
}
