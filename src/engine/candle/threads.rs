//! Sets the number of threads that candle computes with.
//!
//! candle has two thread pools, its own and rayon's. Each takes its size from an environment variable
//! when it is first used, and keeps that size. So the count can be chosen only once in a process.

use std::sync::Once;

use crate::error::{Error, Result};
use crate::native::system;

/// A worker is started with these set to its thread count.
pub const THREAD_VARIABLES: [&str; 2] = ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"];

/// Changing the environment can crash another thread that is reading it from C code. So call this
/// only while no other thread runs such code.
pub fn set_thread_variables(threads: u32) {
    static SET_VARIABLES: Once = Once::new();
    SET_VARIABLES.call_once(|| {
        for name in THREAD_VARIABLES {
            system::set_variable(name, &threads.to_string());
        }
    });
}

/// Fails if this process's pools have another size, and it is too late or unsafe to choose one.
pub fn use_threads(threads: u32) -> Result<()> {
    if system::is_single_threaded() {
        set_thread_variables(threads);
    }
    // In candle's own pool, the calling thread computes beside the workers.
    let own_pool_size = candle_core::utils::barrier_pool().n_workers() + 1;
    // Without the variable, rayon would take every hardware thread, where candle takes every core.
    // This fails only if rayon's pool exists already, and the loop below checks that pool's size.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(own_pool_size).build_global();
    for size in [own_pool_size, rayon::current_num_threads()] {
        if size != threads as usize {
            return Err(Error::Unsupported(format!(
                "candle's thread count is fixed at {size} in this process; for {threads}, start the \
                 program with RAYON_NUM_THREADS={threads} and CANDLE_NUM_THREADS={threads}"
            )));
        }
    }
    Ok(())
}
