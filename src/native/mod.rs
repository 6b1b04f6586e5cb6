//! Safe wrappers over llama.cpp's C interface and the operating system. All of the crate's `unsafe`
//! code is in this folder.
#![allow(unsafe_code)]

pub mod allocations;
pub mod api;
pub mod backend;
mod batch;
pub mod buffers;
mod c_strings;
pub mod context;
mod context_params;
#[cfg(any(feature = "cupti", test))]
pub mod cupti;
pub mod gguf;
pub mod grammar;
pub mod graph;
pub mod limits;
pub mod log;
pub mod matmul;
pub mod model;
mod model_params;
mod mtp;
mod node;
pub mod peak;
mod placement;
mod quant;
pub mod quantizer;
mod read_back;
pub mod rope_tables;
pub mod rpc;
pub mod scratch;
pub mod signals;
pub mod system;
pub mod tensor;
pub mod threads;
pub mod vocabulary;

// The files of this folder reach llama.cpp's raw bindings as `sys`.
use llama_cpp_sys_2 as sys;
