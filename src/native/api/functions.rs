//! The functions of llama.cpp that a measurement calls, as tables of pointers.
//!
//! Each table can be filled from the bundled llama.cpp, in which case the compiler checks every
//! signature, or by looking the names up in a build's libraries. Unlike the parameter structs, these
//! signatures are the same in all versions from b5649 on.

use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;

use super::params::{DefaultParams, RawParams};
use crate::native::sys::{
    self, ggml_backend_buffer_t, ggml_backend_buffer_type_t, ggml_backend_dev_t,
    ggml_backend_reg_t, ggml_backend_sched_t, ggml_backend_t, ggml_tensor, llama_batch_ext,
    llama_context, llama_memory_t, llama_model, llama_sampler, llama_vocab,
};

/// Finds a function by its name in llama.cpp, or by its name in ik_llama.cpp if that differs.
pub type Lookup<'a> = &'a dyn Fn(&str, Option<&str>) -> Option<*mut c_void>;

macro_rules! first {
    ($first:expr $(, $rest:expr)*) => {
        $first
    };
}

/// Defines a table. An entry is `NAME: (ARGUMENTS) -> RESULT`, which may be followed by:
/// - `, symbol "..."`, the name in the library if that is not `NAME`, as with C++ functions;
/// - `, in_ik "..."`, the name in ik_llama.cpp;
/// - `, bundled EXPRESSION`, the bundled function if that is not `sys::NAME`.
macro_rules! table {
    (
        $(#[$doc:meta])* $table:ident
        required {$(
            $name:ident: ($($argument:ty),*) $(-> $result:ty)?
            $(, in_ik $ik_name:literal)? $(, bundled $bundled:expr)?;
        )*}
        optional {$(
            $optional:ident: ($($optional_argument:ty),*) $(-> $optional_result:ty)?
            $(, symbol $symbol:literal)? $(, in_ik $optional_ik_name:literal)?
            $(, bundled $optional_bundled:expr)?;
        )*}
    ) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $optional:
                Option<unsafe extern "C" fn($($optional_argument),*) $(-> $optional_result)?>,)*
        }

        #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
        impl $table {
            pub fn bundled() -> Self {
                Self {
                    $($name: first!($($bundled,)? sys::$name),)*
                    $($optional: Some(first!($($optional_bundled,)? sys::$optional)),)*
                }
            }

            /// The error is the name of a required function that the build lacks.
            pub fn find(lookup: Lookup) -> Result<Self, &'static str> {
                Ok(Self {
                    $($name: {
                        let name = stringify!($name);
                        let address = lookup(name, first!($(Some($ik_name),)? None)).ok_or(name)?;
                        // SAFETY: the function of that name has this signature.
                        unsafe { transmute::<*mut c_void, _>(address) }
                    },)*
                    $($optional: {
                        let name = first!($($symbol,)? stringify!($optional));
                        let address = lookup(name, first!($(Some($optional_ik_name),)? None));
                        // SAFETY: the function of that name has this signature.
                        address.map(|address| unsafe { transmute::<*mut c_void, _>(address) })
                    },)*
                })
            }
        }
    };
}

/// Gives a bundled function a signature in which a struct is replaced by a larger one.
macro_rules! widened {
    ($function:path) => {
        // SAFETY: the struct travels in memory, and the function uses only its start.
        unsafe { transmute::<*const (), _>($function as *const ()) }
    };
}

/// A `llama_batch`. ik_llama.cpp's has three more numbers, which it ignores if positions are given.
#[repr(C)]
pub struct BatchArgument {
    pub batch: sys::llama_batch,
    pub unused: [i32; 4],
}

// These are defined in shim.cpp.
unsafe extern "C" {
    fn dyno_scheduler(context: *const llama_context) -> ggml_backend_sched_t;
    fn dyno_model_tensor(model: *const llama_model, name: *const c_char) -> *const ggml_tensor;
    fn dyno_bundled_memory_breakdown() -> unsafe extern "C" fn();
}

table! {
    /// The functions of libllama. Every build must have the required ones.
    Llama
    required {
        llama_backend_init: ();
        llama_log_set: (sys::ggml_log_callback, *mut c_void);
        llama_print_system_info: () -> *const c_char;
        llama_max_devices: () -> usize;
        llama_supports_gpu_offload: () -> bool;
        llama_numa_init: (sys::ggml_numa_strategy);
        ggml_backend_cpu_buffer_type: () -> ggml_backend_buffer_type_t;

        llama_model_default_params: () -> RawParams,
            bundled widened!(sys::llama_model_default_params);
        llama_model_load_from_file: (*const c_char, RawParams) -> *mut llama_model,
            bundled widened!(sys::llama_model_load_from_file);
        llama_model_free: (*mut llama_model), in_ik "llama_free_model";
        llama_model_desc: (*const llama_model, *mut c_char, usize) -> i32;
        llama_model_n_layer: (*const llama_model) -> i32, in_ik "llama_n_layer";
        llama_model_rope_type: (*const llama_model) -> sys::llama_rope_type, in_ik "llama_rope_type";
        llama_model_has_encoder: (*const llama_model) -> bool;
        llama_model_has_decoder: (*const llama_model) -> bool;
        llama_model_is_recurrent: (*const llama_model) -> bool;
        llama_model_chat_template: (*const llama_model, *const c_char) -> *const c_char;
        llama_model_get_vocab: (*const llama_model) -> *const llama_vocab;

        llama_vocab_type: (*const llama_vocab) -> sys::llama_vocab_type;
        llama_vocab_n_tokens: (*const llama_vocab) -> i32;
        llama_vocab_get_add_bos: (*const llama_vocab) -> bool;
        llama_vocab_bos: (*const llama_vocab) -> i32;
        llama_vocab_eos: (*const llama_vocab) -> i32;
        llama_vocab_is_eog: (*const llama_vocab, i32) -> bool;
        llama_tokenize: (*const llama_vocab, *const c_char, i32, *mut i32, i32, bool, bool) -> i32,
            in_ik "llama_vocab_tokenize";
        llama_token_to_piece: (*const llama_vocab, i32, *mut c_char, i32, i32, bool) -> i32,
            in_ik "llama_token_to_piece_vocab";

        llama_context_default_params: () -> RawParams,
            bundled widened!(sys::llama_context_default_params);
        llama_init_from_model: (*mut llama_model, RawParams) -> *mut llama_context,
            bundled widened!(sys::llama_init_from_model);
        llama_free: (*mut llama_context);
        llama_n_ctx: (*const llama_context) -> u32;
        llama_n_batch: (*const llama_context) -> u32;
        llama_n_ubatch: (*const llama_context) -> u32;
        llama_n_seq_max: (*const llama_context) -> u32;
        llama_n_threads: (*mut llama_context) -> i32;
        llama_n_threads_batch: (*mut llama_context) -> i32;
        llama_set_abort_callback: (*mut llama_context, sys::ggml_abort_callback, *mut c_void);
        llama_synchronize: (*mut llama_context);
        llama_get_logits_ith: (*mut llama_context, i32) -> *mut f32;

        // ik_llama.cpp's functions take the context in place of the memory, and ignore the bool.
        llama_memory_clear: (llama_memory_t, bool), in_ik "llama_kv_cache_clear";
        llama_memory_seq_rm: (llama_memory_t, i32, i32, i32) -> bool, in_ik "llama_kv_cache_seq_rm";
        llama_memory_seq_pos_max: (llama_memory_t, i32) -> i32, in_ik "llama_kv_cache_seq_pos_max";

        // The last argument is flags, which must be 0. Only ik_llama.cpp's functions have it.
        llama_state_seq_get_size: (*mut llama_context, i32, u32) -> usize,
            bundled sys::llama_state_seq_get_size_ext;
        llama_state_seq_get_data: (*mut llama_context, *mut u8, usize, i32, u32) -> usize,
            bundled sys::llama_state_seq_get_data_ext;
        llama_state_seq_set_data: (*mut llama_context, *const u8, usize, i32, u32) -> usize,
            bundled sys::llama_state_seq_set_data_ext;
    }
    optional {
        llama_version: () -> *const c_char;
        ggml_version: () -> *const c_char;
        ggml_commit: () -> *const c_char;
        ggml_is_numa: () -> bool;
        llama_model_load_from_splits: (*mut *const c_char, usize, RawParams) -> *mut llama_model,
            bundled widened!(sys::llama_model_load_from_splits);
        llama_model_is_hybrid: (*const llama_model) -> bool;
        llama_model_n_swa: (*const llama_model) -> i32;
        llama_model_n_layer_nextn: (*const llama_model) -> i32;
        llama_vocab_is_control: (*const llama_vocab, i32) -> bool;
        llama_vocab_get_suppress_tokens: (*const llama_vocab, *mut i32) -> *const i32;
        llama_n_ctx_seq: (*const llama_context) -> u32;
        llama_n_rs_seq: (*const llama_context) -> u32;
        llama_get_memory: (*const llama_context) -> llama_memory_t;
        llama_get_embeddings_ith: (*mut llama_context, i32) -> *mut f32;
        llama_decode: (*mut llama_context, BatchArgument) -> i32, bundled widened!(sys::llama_decode);
        llama_state_seq_get_size_ext: (*mut llama_context, i32, u32) -> usize;
        llama_state_seq_get_data_ext: (*mut llama_context, *mut u8, usize, i32, u32) -> usize;
        llama_state_seq_set_data_ext: (*mut llama_context, *const u8, usize, i32, u32) -> usize;

        // These three are C++ functions, which llama.cpp exports but does not promise.
        scheduler_of: (*const llama_context) -> ggml_backend_sched_t,
            symbol "_ZNK13llama_context9get_schedEv", bundled dyno_scheduler;
        tensor_of: (*const llama_model, *const c_char) -> *const ggml_tensor,
            symbol "_ZNK11llama_model10get_tensorEPKc", bundled dyno_model_tensor;
        // This returns a `std::map`, so only shim.cpp knows its signature and can call it.
        memory_breakdown: (), symbol "_ZNK13llama_context16memory_breakdownEv",
            // SAFETY: the shim only returns an address.
            bundled unsafe { dyno_bundled_memory_breakdown() };
    }
}

table! {
    /// The batches of `llama_process`, which has replaced `llama_decode`.
    Extended
    required {
        llama_batch_ext_init: (*mut llama_context) -> *mut llama_batch_ext;
        llama_batch_ext_free: (*mut llama_batch_ext);
        llama_batch_ext_clear: (*mut llama_batch_ext);
        llama_batch_ext_add_token: (*mut llama_batch_ext, i32, i32) -> i32;
        llama_batch_ext_set_pos: (*mut llama_batch_ext, i32, *const i32) -> bool;
        llama_batch_ext_set_output_logits: (*mut llama_batch_ext, i32, bool) -> bool;
        llama_process: (*mut llama_context, sys::llama_process_type, *mut llama_batch_ext) -> i32;
    }
    optional {}
}

table! {
    /// ggml's list of back ends and their devices. ik_llama.cpp has none.
    Registry
    required {
        ggml_backend_load_all_from_path: (*const c_char);
        ggml_backend_register: (ggml_backend_reg_t);
        ggml_backend_reg_count: () -> usize;
        ggml_backend_reg_get: (usize) -> ggml_backend_reg_t;
        ggml_backend_reg_name: (ggml_backend_reg_t) -> *const c_char;
        ggml_backend_reg_by_name: (*const c_char) -> ggml_backend_reg_t;
        ggml_backend_reg_get_proc_address: (ggml_backend_reg_t, *const c_char) -> *mut c_void;
        ggml_backend_dev_count: () -> usize;
        ggml_backend_dev_get: (usize) -> ggml_backend_dev_t;
        ggml_backend_dev_by_name: (*const c_char) -> ggml_backend_dev_t;
        ggml_backend_dev_name: (ggml_backend_dev_t) -> *const c_char;
        ggml_backend_dev_type: (ggml_backend_dev_t) -> sys::ggml_backend_dev_type;
        ggml_backend_dev_get_props: (ggml_backend_dev_t, *mut sys::ggml_backend_dev_props);
        ggml_backend_dev_buffer_type: (ggml_backend_dev_t) -> ggml_backend_buffer_type_t;
        ggml_backend_buft_name: (ggml_backend_buffer_type_t) -> *const c_char;
        ggml_backend_buft_is_host: (ggml_backend_buffer_type_t) -> bool;
        ggml_backend_buft_get_device: (ggml_backend_buffer_type_t) -> ggml_backend_dev_t;
        ggml_backend_get_device: (ggml_backend_t) -> ggml_backend_dev_t;
        ggml_backend_sched_get_n_backends: (ggml_backend_sched_t) -> c_int;
        ggml_backend_sched_get_backend: (ggml_backend_sched_t, c_int) -> ggml_backend_t;
        ggml_backend_sched_get_n_splits: (ggml_backend_sched_t) -> c_int;
    }
    optional {}
}

table! {
    /// The thread pools of the CPU back end. ik_llama.cpp has none.
    Pools
    required {
        ggml_threadpool_params_default: (c_int) -> sys::ggml_threadpool_params;
        ggml_threadpool_new: (*mut sys::ggml_threadpool_params) -> *mut sys::ggml_threadpool;
        ggml_threadpool_free: (*mut sys::ggml_threadpool);
        llama_attach_threadpool: (*mut llama_context, sys::ggml_threadpool_t, sys::ggml_threadpool_t);
    }
    optional {}
}

table! {
    /// What `profile` needs to look at the nodes of a graph.
    Graph
    required {
        ggml_tensor_overhead: () -> usize;
        ggml_op_name: (sys::ggml_op) -> *const c_char;
        ggml_op_desc: (*const ggml_tensor) -> *const c_char;
        ggml_nbytes: (*const ggml_tensor) -> usize;
        ggml_backend_tensor_get: (*const ggml_tensor, *mut c_void, usize, usize);
        ggml_backend_buffer_get_type: (ggml_backend_buffer_t) -> ggml_backend_buffer_type_t;
        ggml_backend_sched_set_eval_callback:
            (ggml_backend_sched_t, sys::ggml_backend_sched_eval_callback, *mut c_void);
    }
    optional {
        // We never call this. It came together with the flag that marks the nodes to compute.
        ggml_build_forward_select: (), bundled widened!(sys::ggml_build_forward_select);
    }
}

table! {
    /// The sampler that follows a grammar. ik_llama.cpp has another interface for that.
    Grammars
    required {
        llama_sampler_init_grammar:
            (*const llama_vocab, *const c_char, *const c_char) -> *mut llama_sampler;
        llama_sampler_apply: (*mut llama_sampler, *mut sys::llama_token_data_array);
        llama_sampler_accept: (*mut llama_sampler, i32);
        llama_sampler_free: (*mut llama_sampler);
    }
    optional {}
}

impl Llama {
    /// The functions that return the defaults of a model's and of a context's parameters.
    pub fn default_params(&self) -> [DefaultParams; 2] {
        [self.llama_model_default_params, self.llama_context_default_params]
    }
}
