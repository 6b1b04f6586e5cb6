// Gives the scratch buffer of ggml's CPU back end a fixed alignment. scratch.rs says why.
//
// ggml keeps the structs below out of its public headers, so their layouts are repeated here for the
// exact version that Cargo.toml pins. Arrays stand in for the function pointers that are not needed.
#include <cstdint>

#include "ggml-cpu.h"

struct ggml_backend {
    ggml_guid_t guid;
    void (*earlier_functions[12])();
    ggml_status (*graph_compute)(ggml_backend_t, ggml_cgraph *);
    void (*later_functions[3])();
    ggml_backend_dev_t device;
    void * context;
};

struct ggml_backend_device {
    void (*earlier_functions[5])();
    ggml_backend_t (*init_backend)(ggml_backend_dev_t, const char *);
};

namespace {

// Mirrors ggml_backend_cpu_context. ggml calls the scratch buffer `work_data`.
struct cpu_context {
    int n_threads;
    ggml_threadpool_t threadpool;
    uint8_t * work_data;
    size_t work_size;
    ggml_abort_callback abort_callback;
    void * abort_callback_data;
    bool use_ref;
};

constexpr uintptr_t PAGE = 4096;
constexpr uintptr_t PAGE_OFFSET = 16;

// Returns the first address in the allocated block that lies PAGE_OFFSET bytes into a page.
// The subtraction may wrap around, which leaves the remainder correct.
uint8_t * scratch_start(const cpu_context & cpu) {
    return cpu.work_data + (PAGE_OFFSET - reinterpret_cast<uintptr_t>(cpu.work_data)) % PAGE;
}

// Replaces ggml_backend_cpu_graph_compute, and differs from it only in where the buffer starts.
// It allocates one page more than the graph needs, so that the buffer can start anywhere in the
// first page. The back end still owns the block, and frees it as usual.
ggml_status compute_with_fixed_scratch(ggml_backend_t backend, ggml_cgraph * graph) {
    cpu_context & cpu = *static_cast<cpu_context *>(backend->context);
    ggml_cplan plan = ggml_graph_plan(graph, cpu.n_threads, cpu.threadpool);
    if (plan.work_size + PAGE > cpu.work_size) {
        delete[] cpu.work_data;
        cpu.work_size = plan.work_size + PAGE;
        cpu.work_data = new uint8_t[cpu.work_size];
    }
    plan.work_data = scratch_start(cpu);
    plan.abort_callback = cpu.abort_callback;
    plan.abort_callback_data = cpu.abort_callback_data;
    plan.use_ref = cpu.use_ref;
    return ggml_graph_compute(graph, &plan);
}

} // namespace

// Installs the replacement in one back end, and returns the buffer's address. Before the first graph
// there is no buffer, so this returns the offset within a page that the buffer will have.
extern "C" uintptr_t dyno_fix_scratch(ggml_backend_t cpu_backend) {
    cpu_backend->graph_compute = compute_with_fixed_scratch;
    const cpu_context & cpu = *static_cast<cpu_context *>(cpu_backend->context);
    return cpu.work_data ? reinterpret_cast<uintptr_t>(scratch_start(cpu)) : PAGE_OFFSET;
}

// Makes the CPU device install the replacement in each back end that it creates.
extern "C" void dyno_fix_scratch_of_later_backends(ggml_backend_dev_t cpu_device) {
    cpu_device->init_backend = [](ggml_backend_dev_t, const char *) {
        ggml_backend_t backend = ggml_backend_cpu_init();
        dyno_fix_scratch(backend);
        return backend;
    };
}
