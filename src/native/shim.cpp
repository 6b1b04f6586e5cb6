// C functions through which Rust reaches llama.cpp's internal C++ interface.
//
// llama.cpp does not install its internal headers, so the declarations that we need are repeated
// here for the exact version that Cargo.toml pins. The linker finds the definitions in llama.cpp.
#include <exception>
#include <map>
#include <new>

#include "llama.h"

// These declarations are from llama-ext.h.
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

// This is the one method that we need from llama-model.h.
struct llama_model { const ggml_tensor * get_tensor(const char * name) const; };

class llm_graph_result;
// Mirrors the first fields of llm_graph_result, which is in llama-graph.h.
struct graph_tensors { void * virtual_table; ggml_tensor * inp_tokens, * inp_embd, * logits, * embd, * embd_pooled; };

extern "C" const ggml_tensor * dyno_output_without_logits(llama_context *);

// These are the two methods that we need from llama-context.h. The private one returns the last
// graph's result. It stays private here, since some compilers put that into the symbol's name.
struct llama_context {
    ggml_backend_sched_t get_sched() const;

private:
    llm_graph_result * get_gf_res_prev();
    friend const ggml_tensor * dyno_output_without_logits(llama_context *);
};

extern "C" ggml_backend_sched_t dyno_scheduler(const llama_context * context) {
    return context->get_sched();
}

extern "C" const ggml_tensor * dyno_model_tensor(const llama_model * model, const char * name) {
    return model->get_tensor(name);
}

// Returns the embeddings that the last graph computed, or null if that graph ended in logits.
extern "C" const ggml_tensor * dyno_output_without_logits(llama_context * context) {
    const auto * graph = reinterpret_cast<const graph_tensors *>(context->get_gf_res_prev());
    if (graph->logits) return nullptr;
    return graph->embd_pooled ? graph->embd_pooled : graph->embd;
}

// llama_context::memory_breakdown of another build is called through the same type of pointer.
using memory_breakdown = decltype(&llama_get_memory_breakdown);

extern "C" memory_breakdown dyno_bundled_memory_breakdown() {
    return llama_get_memory_breakdown;
}

// Calls `each` for every type of buffer, with the bytes of weights, of cache and of compute buffers.
extern "C" void dyno_memory_breakdown(
        memory_breakdown breakdown, const llama_context * context,
        void (*each)(void *, ggml_backend_buffer_type_t, size_t, size_t, size_t), void * user) {
    for (const auto & [buffer_type, bytes] : breakdown(context)) {
        each(user, buffer_type, bytes.model, bytes.context, bytes.compute);
    }
}

// Has a llama_*_default_params function write straight into `destination`, so that the bytes which
// it does not write stay as they were. The destructor rules out a temporary copy.
struct raw_params { char bytes[1024]; ~raw_params() {} };
extern "C" void dyno_write_params(raw_params (*function)(), raw_params * destination) {
    new (destination) raw_params(function());
}

// Returns false if a sampler throws, since an exception must not unwind into Rust.
extern "C" bool dyno_try_accept(void (*accept)(llama_sampler *, llama_token), llama_sampler * sampler, llama_token token) {
    try {
        accept(sampler, token);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}

// Writes to `types` the type that the quantizer would give each of the `count` tensors.
// An exception must not unwind into Rust, so its message is passed to `fail` instead.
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
