// llama.cpp's tokenizer behind two plain functions, for ctypes.

#include <llama.h>

static void quiet(enum ggml_log_level level, const char* text, void* data) {}

const struct llama_vocab* open_vocabulary(const char* path) {
  llama_log_set(quiet, NULL);
  struct llama_model_params params = llama_model_default_params();
  params.vocab_only = true;
  struct llama_model* model = llama_model_load_from_file(path, params);
  return model ? llama_model_get_vocab(model) : NULL;
}

int tokenize(const struct llama_vocab* vocabulary, const char* text, int size, int* ids, int room) {
  return llama_tokenize(vocabulary, text, size, ids, room, true, true);
}
