// C entry points for the parts of llama.cpp's src/llama-ext.h and src/llama-context.h that we need.
// Those are not installed, so their declarations are repeated here for the exact version that Cargo.toml pins.
#include <cstdlib>
#include <exception>
#include <map>
#include <new>

#include "llama.h"

struct llama_memory_breakdown_data { size_t model, context, compute; };
std::map<ggml_backend_buffer_type_t, llama_memory_breakdown_data> llama_get_memory_breakdown(const llama_context *);

struct llama_quant_model_desc {
    const char * architecture;
    uint32_t n_embd, n_ff, n_layer, n_head, n_head_kv, n_expert, n_embd_head_k, n_embd_head_v;
};
struct quantize_state_impl;
llama_model * llama_quant_model_from_metadata(const llama_quant_model_desc *);
quantize_state_impl * llama_quant_init(const llama_model *, const llama_model_quantize_params *);
void llama_quant_compute_types(quantize_state_impl *, llama_ftype, ggml_tensor **, ggml_type *, size_t);
void llama_quant_free(quantize_state_impl *);

struct llama_context { ggml_backend_sched_t get_sched() const; };

// llama.h sets this callback once and for all, and even an idle one changes how a GPU runs a graph.
extern "C" void dyno_set_eval_callback(const llama_context * context, ggml_backend_sched_eval_callback callback, void * user) {
    ggml_backend_sched_set_eval_callback(context->get_sched(), callback, user);
}

extern "C" int dyno_graph_splits(const llama_context * context) {
    return ggml_backend_sched_get_n_splits(context->get_sched());
}

extern "C" void dyno_memory_breakdown(
        const llama_context * context,
        void (*each)(void *, ggml_backend_buffer_type_t, size_t, size_t, size_t), void * user) {
    for (const auto & [buffer_type, bytes] : llama_get_memory_breakdown(context)) {
        each(user, buffer_type, bytes.model, bytes.context, bytes.compute);
    }
}

// An exception must not unwind into Rust, so it becomes a message for `fail`.
extern "C" void dyno_quant_types(
        const llama_quant_model_desc * shape, llama_ftype ftype, ggml_tensor ** tensors, ggml_type * types, size_t count,
        void (*fail)(void *, const char *), void * user) {
    const llama_model_quantize_params params = llama_model_quantize_default_params();
    llama_model * model = nullptr;
    quantize_state_impl * state = nullptr;
    try {
        model = llama_quant_model_from_metadata(shape);
        state = llama_quant_init(model, &params);
        llama_quant_compute_types(state, ftype, tensors, types, count);
    } catch (const std::exception & error) {
        fail(user, error.what());
    }
    llama_quant_free(state);
    llama_model_free(model);
}

// ggml takes its CPU scratch buffer from new[], which aligns to 16 bytes. With AVX-512, attention
// takes 40% longer unless that happens to be a cache line, so the heap's history would decide rates.
#ifndef _WIN32
void * operator new[](std::size_t size) {
    void * block = nullptr;
    if (posix_memalign(&block, size < 4096 ? 16 : 64, size ? size : 1) != 0) throw std::bad_alloc();
    return block;
}
void operator delete[](void * block) noexcept { std::free(block); }
void operator delete[](void * block, std::size_t) noexcept { std::free(block); }
#endif
