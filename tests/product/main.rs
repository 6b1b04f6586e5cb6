//! Tests of the library and the command line on tiny synthetic models. They are all in one binary,
//! so that the engines are linked only once. `support.rs` has the helpers that most of them use.

#[cfg(target_os = "linux")]
mod applied;
mod architecture;
mod bad_input;
mod bench;
#[cfg(all(target_os = "linux", not(feature = "cuda")))]
mod bisect;
#[cfg(all(target_os = "linux", not(feature = "cuda")))]
mod builds;
mod caches;
mod compare;
#[cfg(all(target_os = "linux", not(feature = "cuda")))]
mod conda_builds;
mod conversion;
mod crafted;
#[cfg(target_os = "linux")]
mod crashes;
mod cuts;
mod fidelity;
mod fuzz;
#[path = "../../src/fuzzer.rs"]
mod fuzzer;
mod gate;
mod gpu_plans;
mod hub;
mod hub_failures;
mod hub_like_llama_cpp;
mod interrupted;
#[cfg(all(target_os = "linux", not(feature = "cuda")))]
mod lavapipe;
mod making;
mod memory;
mod mock_hub;
mod model_kinds;
mod multimodal;
#[cfg(target_os = "linux")]
mod nvidia;
mod ollama;
#[cfg(target_os = "linux")]
mod processes;
mod profile;
mod ranking;
mod results;
mod rpc;
mod run;
#[cfg(target_os = "linux")]
mod saving;
#[cfg(all(target_os = "linux", not(feature = "cuda")))]
mod small_checkout;
mod snapshots;
mod speculation;
mod support;
#[cfg(target_os = "linux")]
mod survival;
mod sweeps;
mod telemetry;
mod tiny;
mod verify;
#[cfg(target_os = "linux")]
mod workers;

/// candle's memory is measured by counting allocations.
#[global_allocator]
static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;
